"""Jobs of several real processes, and the faults done to them."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

from support.runs import tiny

PATIENCE = 60
ENDLESS = {"data_path": None, "mock_data": True, "vocab_size": 64, "train_iters": 10**6}


def job(**changes):
    """A `train` command whose batch divides among one, two, three or four ranks."""
    usual = {"micro_batch_size": 1, "global_batch_size": 12, "train_iters": 3, "device": "cpu"}
    return tiny(**{**usual, **changes})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_variables(rank, size, port):
    """What Ray Train gives a worker on one node."""
    values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {**values, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def errors(log):
    return [line for line in log.splitlines() if line.startswith("error")]


class Started:
    """A process in the background, with its output in a file."""

    def __init__(self, command, log, env):
        self.path = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=log.parent,
                env={**os.environ, **{name: str(value) for name, value in env.items()}},
                stdout=file,
                stderr=file,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self.path.read_text(errors="replace")

    def await_training(self):
        wait_until(lambda: "| lm loss:" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def ranks(self):
        """The ids of its children, by rank."""
        found = {}
        for status in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{self.pid}\n" in status.read_text():
                    entries = (status.parent / "environ").read_text().split("\0")
                    names = ("RANK=", "OMPI_COMM_WORLD_RANK=")
                    for entry in (entry for entry in entries if entry.startswith(names)):
                        found[int(entry.partition("=")[2])] = int(status.parent.name)
        return [found[rank] for rank in sorted(found)]

    def end(self, status):
        assert self.process.wait(PATIENCE) == status, self.log
        return self.log

    def error(self, status=1):
        found = errors(self.end(status))
        assert len(found) == 1, self.log
        return found[0]


@contextlib.contextmanager
def starter(folder):
    """Gives a function that starts a process, and kills those that are left at the end."""
    started = []

    def start(command, env=None):
        started.append(Started(command, folder / f"process{len(started)}.log", env or {}))
        return started[-1]

    try:
        yield start
    finally:
        for each in started:
            for pid in each.ranks() if each.process.poll() is None else []:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)
            each.process.kill()
            each.process.wait()
