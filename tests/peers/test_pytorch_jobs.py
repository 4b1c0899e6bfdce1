"""Real PyTorch jobs go wrong under `run`, and are explained."""

import re
import sys

import pytest
from support.jobs import starter
from support.nodes import with_tmpfs


@pytest.fixture
def run(megalith):
    with starter(megalith.folder) as start:

        def run_script(script, *flags, inside=(), env=None):
            (megalith.folder / "job.py").write_text(script)
            words = ["run", "--log-dir", "logs", *flags, "--", sys.executable, "job.py"]
            return start([*inside, *megalith.command(*words)], env)

        yield run_script


# The second does what old PyTorch did: it maps more than there is, and finds out on writing.
OVERFILL = [
    "import torch\ntorch.ones(8 << 20).share_memory_()",
    """import torch
with open("/dev/shm/batch", "wb") as file:
    file.truncate(32 << 20)
torch.from_file("/dev/shm/batch", shared=True, size=8 << 20).fill_(1)""",
]


@pytest.mark.parametrize(
    "script, status", [(OVERFILL[0], 1), (OVERFILL[1], 135)], ids=["new", "old"]
)
def test_a_small_shared_memory(run, script, status):
    log = run(script, inside=with_tmpfs("/dev/shm", "size=4m")).end(status)
    assert "warning: shm-too-small: /dev/shm has 4.0 MiB" in log
    assert re.search(r"\n  root cause: (likely )?shm-too-small\n", log)


def test_a_stale_extension_lock(run, megalith):
    lock = megalith.folder / "build/fused_adam/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    script = """from torch.utils.file_baton import FileBaton
print("building")
baton = FileBaton("build/fused_adam/lock")
baton.try_acquire() or baton.wait()"""
    job = run(script, "--stall-timeout", 2)
    assert job.error().startswith("error [stale-build-lock]: no output for")
    assert f"keeps looking at {lock}" in job.log and f"rm {lock}" in job.log


def test_a_rank_raises_while_the_other_waits_in_a_collective(run):
    # PyTorch's threads sometimes abort a Python that is shutting down, so this one skips that.
    script = """import atexit, os, torch, torch.distributed as dist
atexit.register(os._exit, 1)
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("sum", total.item(), flush=True)
if dist.get_rank() == 1:
    raise ValueError("a bad batch")
dist.all_reduce(total)"""
    job = run(script, "--nproc-per-node", 2, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert re.match(r"error: rank 1 \(.*\): exited with status 1", job.error())
    assert re.search(r"the first error: logs/rank1.log:\d+: ValueError: a bad batch", job.log)
    assert job.log.count("sum 2.0") == 2 and "rank 0: failed on losing a peer" in job.log
