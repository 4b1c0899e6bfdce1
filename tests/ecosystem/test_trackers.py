"""MLflow with a real store, and the client of Weights & Biases in its offline mode."""

import shutil
import signal
import subprocess
import sys

import megalith as package
import mlflow
import pytest
from support.jobs import wait_until
from support.runs import TEXT, TINY, rows, tiny

FLAGS = TINY | {"train_iters": 30, "eval_interval": 5, "eval_iters": 1, "save_interval": 10}
FLAGS |= {"load": "run", "save": "run"}


@pytest.fixture
def store(megalith, monkeypatch):
    (megalith.folder / "text.txt").write_text(TEXT)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{megalith.folder}/mlflow.db")
    return mlflow.MlflowClient()


def runs_in(store):
    experiment = store.get_experiment_by_name("megalith")
    return store.search_runs([experiment.experiment_id]) if experiment else []


def assert_each_once(store, path):
    (run,) = runs_in(store)
    for key in ("loss", "learning_rate", "validation_loss"):
        found = sorted((m.step, m.value) for m in store.get_metric_history(run.info.run_id, key))
        assert found == [(row["iteration"], row[key]) for row in rows(path) if key in row]
    return run


def test_steps_that_a_resume_repeats_arrive_once(megalith, store):
    package.train(**FLAGS, exit_interval=17, report_to="mlflow")
    package.train(**FLAGS | {"load": "run/iter_0000010"}, report_to=["mlflow"])
    with pytest.raises(package.MegalithError):
        package.train(**FLAGS, no_such_flag=1, report_to="mlflow")
    run = assert_each_once(store, megalith.folder / "run/metrics.jsonl")
    assert (run.info.status, run.data.params["train_iters"]) == ("FINISHED", "30")

    shutil.rmtree(megalith.folder / "run")
    package.train(**FLAGS, report_to="mlflow")
    assert len(runs_in(store)) == 2


def test_a_follower_keeps_up_with_a_job_that_goes_back(megalith, store):
    def last_step():
        return max(
            (
                m.step
                for run in runs_in(store)
                for m in store.get_metric_history(run.info.run_id, "loss")
            ),
            default=0,
        )

    assert not runs_in(store)
    command = [sys.executable, "-m", "megalith.report", "m", "--to", "mlflow"]
    with subprocess.Popen([*command, "--follow"]) as follower:
        try:
            megalith(*tiny(**FLAGS, exit_interval=17, metrics_file="m"))
            wait_until(lambda: last_step() == 17)
            megalith(*tiny(**FLAGS | {"load": "run/iter_0000010"}, metrics_file="m"))
            wait_until(lambda: last_step() == 30)
        finally:
            follower.send_signal(signal.SIGINT)
    subprocess.run(command, check=True)
    assert_each_once(store, megalith.folder / "m")


def test_a_tracker_that_fails_stops_no_training_and_can_catch_up(megalith, store, monkeypatch):
    with monkeypatch.context() as broken, pytest.warns(UserWarning, match="megalith.report"):
        broken.setattr(mlflow.MlflowClient, "log_batch", lambda *_, **__: 1 / 0)
        assert package.train(**FLAGS, report_to="mlflow")["finished"]
    subprocess.run(
        [sys.executable, "-m", "megalith.report", "run/metrics.jsonl", "--to", "mlflow"], check=True
    )
    assert_each_once(store, megalith.folder / "run/metrics.jsonl")


def test_wandb_records_the_run(megalith, store, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    package.train(**FLAGS, report_to="wandb")
    (record,) = megalith.folder.glob("wandb/offline-*/*.wandb")
    last = rows(megalith.folder / "run/metrics.jsonl")[-1]
    assert repr(last["validation_loss"]).encode() in record.read_bytes()
