"""`doctor` finds a blocker exactly when `train` refuses to start, and changes nothing."""

import json
import os
import shutil
import subprocess

import pytest
from support.runs import await_steps, resume, running, tiny

TUNE = ["train", "--data-path", "text.txt", "--train-iters", 2, "--finetune"]


def cut(pattern):
    def change(folder):
        file = next(folder.glob(pattern))
        os.truncate(file, file.stat().st_size // 2)

    return change


def flip(pattern):
    def change(folder):
        file = next(folder.glob(pattern))
        file.write_bytes(file.read_bytes()[:-1] + b"\x7f")

    return change


def remove(pattern):
    return lambda folder: next(folder.glob(pattern)).unlink()


def leave(path):
    return lambda folder: (folder / path).mkdir()


# The command, what happens to the files first, and the words of the refusal if there is one. `run`
# has stopped at iteration 4 of 8, and `hf` is a Hugging Face copy of it.
JOBS = {
    "new folder": (tiny(save="new/deep"), None, None),
    "resume": (resume(), None, None),
    "resume after a kill": (resume(), leave("run/.megalith-saving-6"), None),
    "tuning": ([*TUNE, "--load", "hf", "--save", "new"], None, None),
    "tuning needs no moments": ([*TUNE, "--load", "run"], remove("run/*/optimizer*"), None),
    "another run's folder": (tiny(save="run"), None, "already holds checkpoints"),
    "a model's folder": (tiny(save="hf"), None, "a model's own folder"),
    "a file as --save": (tiny(save="text.txt"), None, "text.txt"),
    "under a file": (tiny(save="text.txt/out"), None, "text.txt"),
    "a stranger in the way": (resume(), leave("run/iter_0000008"), "in this run's way"),
    "nothing left to do": ([*resume()[:4], "new", "--train-iters", 4], None, "nothing would reach"),
    "no weights": ([*TUNE, "--load", "hf"], remove("hf/model*"), "model.safetensors"),
    "cut weights": ([*TUNE, "--load", "hf"], cut("hf/model*"), "model.safetensors"),
    "a flipped weight": (resume(), flip("run/*/model*.safetensors"), "checksum"),
    "cut moments": (resume(), cut("run/*/optimizer*.safetensors"), "optimizer"),
    "no moments": (resume(), remove("run/*/optimizer*"), "optimizer"),
    "a stranger's metrics": (tiny(metrics_file="hf/config.json"), None, "other than metrics"),
    "a folder for metrics": (tiny(metrics_file="hf"), None, "Is a directory"),
    "a file for events": (tiny(tensorboard_dir="text.txt"), None, "Not a directory"),
    "a stranger's profile": (tiny(profile="text.txt"), None, "other than a profile"),
    "a device for a profile": (tiny(profile="/dev/null"), None, "a device or a pipe"),
    "a profile where no file can be": (tiny(profile="/proc/p"), None, "/proc/p"),
    "no --save": (tiny(save=None), None, None),
    "a used MLPerf log": (tiny(mlperf_log="text.txt"), None, "exists already"),
    "all the outputs": (tiny(profile="p", mlperf_log="l", tensorboard_dir="hf"), None, None),
    "restarts from nothing": (tiny(max_restarts=1), None, "add --save"),
}


def read_process_state(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def blockers(megalith, words):
    """What `doctor` says would stop the job."""
    node = megalith.folder.parent / "bare-node"
    node.mkdir(exist_ok=True)
    command = megalith.command("doctor", *words[1:], "--sysroot", node, "--json")
    done = subprocess.run(command, cwd=megalith.folder, capture_output=True, text=True)
    if done.returncode == 2:
        return done.stderr
    report = json.loads(done.stdout)
    found = "".join(each["evidence"] for each in report["findings"] if each["stops"])
    assert found or "the weights" in report["checked"]
    return found


@pytest.mark.usefixtures("checkpoint")
@pytest.mark.parametrize("job", JOBS)
def test_doctor_and_train_agree(megalith, job):
    words, change, refusal = JOBS[job]
    megalith("convert", "--load", "run", "--save", "hf")
    if change:
        change(megalith.folder)
    before = read_process_state(megalith.folder)
    found = blockers(megalith, words)
    assert read_process_state(megalith.folder) == before
    if refusal:
        assert refusal in found and refusal in megalith.error(*words)
    else:
        assert not found
        megalith(*words)


@pytest.mark.usefixtures("text")
@pytest.mark.parametrize(
    ("output", "lock_is_lost"), [("save", False), ("save", True), ("metrics_file", False)]
)
def test_both_see_a_live_run(megalith, output, lock_is_lost):
    words = tiny(**{output: "out"})
    with running(megalith, *tiny(**{output: "out"}, train_iters=10**5, save_interval=10**5)) as run:
        await_steps(run, 1)
        if lock_is_lost:
            shutil.rmtree(megalith.folder / "out")
            (megalith.folder / "out").mkdir()
        assert "another run is" in blockers(megalith, words)
        assert "another run is" in megalith.error(*words)
    assert not blockers(megalith, words)
    megalith(*words)


@pytest.mark.usefixtures("text")
def test_both_miss_a_gpu_that_was_asked_for(megalith):
    words, hidden = tiny(device="cuda"), {"CUDA_VISIBLE_DEVICES": ""}
    said = megalith.error(*words, env=hidden)
    assert "--device cuda" in said and megalith.error("doctor", *words[1:], env=hidden) == said
