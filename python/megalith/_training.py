"""`train`, as a call or as a loop over its metrics."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from megalith._commands import run
from megalith._data import DATA_FLAGS
from megalith._metrics import MetricsFollower
from megalith._program import Json, Process
from megalith._progress import Progress
from megalith._trackers import Reporter


class StopTraining(Exception):
    """A callback raises this to save the run and end it."""


def files_named_by(flags: dict[str, object]) -> dict[str, str]:
    """The save folder and the metrics file, or "". The program reads any job file for us."""
    files = {name: str(flags.get(name) or "") for name in ("save", "metrics_file")}
    if flags.get("config"):
        plain = {k: v for k, v in flags.items() if k not in DATA_FLAGS and k != "reward"}
        (found,) = run("train", plain | {"print_config": True})
        for name in files:
            files[name] = found.get("--" + name.replace("_", "-"), {"values": [""]})["values"][0]
    return files


class Training:
    """A training run that yields each row of its metrics as it comes.

    Use it in a `with` block. Leaving the block early saves the run and stops it. `result` is then
    what `megalith train --json` prints.
    """

    def __init__(self, *, report_to: str | Iterable[str] = (), **flags: object) -> None:
        self.result: Json = {}
        trackers = [report_to] if isinstance(report_to, str) else list(report_to)
        self._rows = self._run([name for name in trackers if name != "none"], flags)

    def __iter__(self) -> Iterator[Json]:
        return self._rows

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, *_: object) -> None:
        self._rows.close()

    def _run(self, trackers: list[str], flags: dict[str, object]) -> Generator[Json, None, None]:
        with contextlib.ExitStack() as stack:
            files = files_named_by(flags)
            # A tracker knows a resumed run by the first row of its file, so that must last.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            folder = files["save"] if trackers and files["save"] else scratch
            path = flags["metrics_file"] = Path(files["metrics_file"] or f"{folder}/metrics.jsonl")
            settings = {
                name: str(value)
                for name, value in flags.items()
                if isinstance(value, str | int | float | os.PathLike) and name != "metrics_file"
            }
            reporter = stack.enter_context(Reporter(path, trackers, settings))
            follower, progress = MetricsFollower(path), Progress()
            follower.read()  # An earlier launch wrote those.
            process = stack.enter_context(contextlib.closing(Process("train", flags)))
            was_stopped = False
            try:
                is_running = True
                while is_running:
                    is_running = process.poll(progress.log)
                    for row in follower.read():
                        progress.add(row)
                        reporter.send()
                        yield row
            except GeneratorExit:
                was_stopped = True
                process.stop(progress.log)
            progress.draw()
            process.check(was_stopped)
            self.result = next(iter(process.output()), {})


def train(
    *,
    callbacks: Iterable[Callable[[Json], object]] = (),
    report_to: str | Iterable[str] = (),
    **flags: object,
) -> Json:
    """Trains, and returns the result. Each callback gets each row of the metrics.

    A data keyword may be rows, such as a `datasets.Dataset`, and `reward` may be a function.
    `report_to` is "mlflow", "wandb" or both.
    """
    listeners = list(callbacks)
    with Training(report_to=report_to, **flags) as training, contextlib.suppress(StopTraining):
        for row in training:
            for listener in listeners:
                listener(row)
    return training.result
