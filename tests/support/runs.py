"""Tiny training runs, and what they leave behind."""

import contextlib
import json
import os
import pty
import random
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GOLDENS = ROOT / "tests/goldens"

SENTENCES = [
    "The mill stands by the river. ",
    "A heron waits under the bridge. ",
    "Nobody has wound the clock. ",
    "Rain is expected before evening.\n",
]
TEXT = "".join(random.Random(0).choices(SENTENCES, k=600))

TINY = {
    "data_path": "text.txt",
    "num_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "seq_length": 32,
    "micro_batch_size": 2,
    "train_iters": 8,
}
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"


def tiny(**changes):
    """A `train` command. True gives a switch, a list several values, and None drops a flag.

    Unless `save` is among the changes, the run keeps nothing.
    """
    words = ["train"]
    throwaway = {} if "save" in changes else {"no_save": True}
    for name, value in {**throwaway, **TINY, **changes}.items():
        if value is not None:
            words.append("--" + name.replace("_", "-"))
            words += [] if value is True else value if isinstance(value, list) else [value]
    return words


def resume(folder="run"):
    return ["train", "--load", folder, "--save", folder]


def json_lines(objects, **options):
    return "".join(json.dumps(each, **options) + "\n" for each in objects)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def steps(path):
    return [row for row in rows(path) if "loss" in row]


def losses(path):
    return [row["loss"] for row in steps(path)]


def untimed_rows(path):
    timed = {"seconds", "tokens_per_second"}
    return [{key: row[key] for key in row.keys() - timed} for row in rows(path)]


def latest(root):
    return root / f"iter_{int((root / 'latest_checkpointed_iteration.txt').read_text()):07}"


def saved(root):
    return sorted(int(path.name[5:]) for path in root.glob("iter_*"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def beside(megalith, name):
    """Another product of the same build."""
    return Path(megalith.program).with_name(name)


@contextlib.contextmanager
def running(megalith, *words):
    """A run in the background. It stalls when its log is not read, so it cannot get far ahead."""
    with subprocess.Popen(
        megalith.command(*words, "--log-interval", 1),
        cwd=megalith.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_at_step(megalith, words, step):
    """Kills a job and all its ranks when it has logged that step."""
    with subprocess.Popen(
        megalith.command(*words),
        cwd=megalith.folder,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        next(line for line in run.stderr if f" {step}/" in line and "lm loss" in line)
        os.killpg(run.pid, 9)


def on_a_terminal(megalith, *words):
    ours, theirs = pty.openpty()
    screen = b""
    command = megalith.command(*words)
    with subprocess.Popen(command, cwd=megalith.folder, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How a terminal says that the other end has closed.
            while piece := os.read(ours, 4096):
                screen += piece
    os.close(ours)
    assert process.returncode == 0, screen
    return screen


def await_steps(process, count):
    log = ""
    while log.count("| lm loss:") < count:
        line = process.stderr.readline()
        assert line, log
        log += line
