"""Sends a metrics file to MLflow or Weights & Biases, through their own clients."""

import hashlib
import importlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from megalith._metrics import MetricsFollower

Row = dict[str, Any]
KINDS = ("loss", "validation_loss")  # Each row has one of these keys.
SECONDS_BETWEEN_SENDS, SECONDS_BETWEEN_TRIES = 2, 30


def kind_of(row: Row) -> str:
    return KINDS["loss" not in row]


def numbers_in(row: Row) -> dict[str, float]:
    return {
        key: float(value) for key, value in row.items() if value is not None and key != "iteration"
    }


class Tracker(Protocol):
    def open(self, key: str, name: str, settings: Mapping[str, str]) -> dict[str, int]:
        """Finds or makes the run with this key. Returns its last step for each kind of row."""

    def log(self, rows: list[Row]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Mlflow:
    def __init__(self) -> None:
        self._mlflow = importlib.import_module("mlflow")
        self._client = self._mlflow.MlflowClient()
        # It also fails now, before any training, if the store cannot be reached.
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "megalith")
        known = self._client.get_experiment_by_name(name)
        self._experiment = known.experiment_id if known else self._client.create_experiment(name)

    def open(self, key: str, name: str, settings: Mapping[str, str]) -> dict[str, int]:
        found = self._client.search_runs([self._experiment], f"tags.megalith_run = '{key}'")
        run = (
            found[0]
            if found
            else self._client.create_run(
                self._experiment, tags={"megalith_run": key}, run_name=name
            )
        )
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        for flag in settings.keys() - run.data.params.keys():  # A parameter can never change.
            self._client.log_param(self._id, flag, settings[flag])
        history = {kind: self._client.get_metric_history(self._id, kind) for kind in KINDS}
        return {kind: max((metric.step for metric in history[kind]), default=-1) for kind in KINDS}

    def log(self, rows: list[Row]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        metrics = [
            metric(key, value, now, row["iteration"])
            for row in rows
            for key, value in numbers_in(row).items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class Wandb:
    def __init__(self) -> None:
        self._wandb = importlib.import_module("wandb")

    def open(self, key: str, name: str, settings: Mapping[str, str]) -> dict[str, int]:
        self._run = self._wandb.init(
            id=key,
            resume="allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", "megalith"),
            name=os.environ.get("WANDB_NAME", name),
            settings={"console": "off"},
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="iteration")
        return {kind: int(self._run.summary.get(f"last_step/{kind}", -1)) for kind in KINDS}

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log({"iteration": row["iteration"], **numbers_in(row)})
            self._run.summary[f"last_step/{kind_of(row)}"] = row["iteration"]

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


TRACKERS: dict[str, type[Mlflow | Wandb]] = {"mlflow": Mlflow, "wandb": Wandb}


class Feed:
    """One tracker's view of a file. It sends each step once, and catches up after a failure."""

    def __init__(self, tracker: Tracker, path: Path, settings: Mapping[str, str]) -> None:
        self.tracker, self._path, self._settings = tracker, path, settings
        self._follower = MetricsFollower(path)
        self._waiting: list[Row] = []
        self.key = ""
        self._sent: dict[str, int] | None = None

    def send(self) -> None:
        self._waiting += self._follower.read()
        key = self._key()
        if not key:
            return
        if key != self.key:  # A new run has taken the file.
            self._follower = MetricsFollower(self._path)
            self._waiting, self._sent = self._follower.read(), None
        sent, self._sent = self._sent, None  # After a failure, the tracker is asked again.
        if sent is None:
            sent = self.tracker.open(key, self._path.resolve().parent.name, self._settings)
            self.key = key
        for start in range(0, len(self._waiting), 25):  # MLflow takes 1,000 values at once.
            rows = []
            for row in self._waiting[start : start + 25]:
                if row["iteration"] > sent[kind_of(row)]:
                    sent[kind_of(row)] = row["iteration"]
                    rows.append(row)
            if rows:
                self.tracker.log(rows)
        self._waiting, self._sent = [], sent

    def _key(self) -> str:
        """A run is known by the row of its first step, which holds that step's exact time."""
        if self._path.is_file():
            with self._path.open("rb") as file:
                for line in file:
                    if line.endswith(b"\n") and "seconds" in json.loads(line):
                        return hashlib.sha256(line).hexdigest()[:16]
        return ""


class Reporter:
    """Keeps some trackers up to date with a file. Their failures never stop the training."""

    def __init__(self, path: Path, names: Iterable[str], settings: Mapping[str, str]) -> None:
        if unknown := set(names) - TRACKERS.keys():
            raise ValueError(f"there is no tracker {unknown.pop()!r}; choose from {list(TRACKERS)}")
        self._path, self._due = path, 0.0
        self._feeds = [Feed(TRACKERS[name](), path, settings) for name in names]

    def send(self) -> None:
        if time.monotonic() >= self._due:
            is_whole = self._for_each(Feed.send)
            wait = SECONDS_BETWEEN_SENDS if is_whole else SECONDS_BETWEEN_TRIES
            self._due = time.monotonic() + wait

    def _for_each(self, action: Callable[[Feed], None]) -> bool:
        is_whole = True
        for feed in self._feeds:
            try:
                action(feed)
            except Exception as error:
                is_whole = False
                advice = f"`python -m megalith.report` can send {self._path} later"
                warnings.warn(f"a tracker failed: {error}; {advice}", stacklevel=2)
        return is_whole

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        def finish(feed: Feed) -> None:
            feed.send()
            if feed.key:
                feed.tracker.close(failed=kind not in (None, KeyboardInterrupt))

        # A launch that gave no row must leave the file's earlier run as it is.
        self.is_whole = not self._due or self._for_each(finish)
