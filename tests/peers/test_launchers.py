"""The real torchrun and mpirun start the program unchanged."""

import os
import signal
import sys

import pytest
from support.jobs import ENDLESS, alive, errors, free_port, job, starter
from support.runs import TEXT, losses


def torchrun(*words):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--no-python", *address, *words]


LAUNCHERS = {
    "torchrun": lambda: torchrun("--nproc-per-node", 2),
    "mpirun": lambda: ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2],
}


@pytest.fixture
def start(megalith):
    (megalith.folder / "text.txt").write_text(TEXT)
    with starter(megalith.folder) as start_process:
        yield lambda launcher, **flags: start_process([*launcher, *megalith.command(*job(**flags))])


@pytest.mark.parametrize("name", LAUNCHERS)
def test_it_trains_as_one_rank_does(megalith, start, name):
    run = start(LAUNCHERS[name](), metrics_file="two")
    megalith(*job(metrics_file="one"))
    assert run.end(0).count(f"ranks: 2 ({name})") == 1
    one, two = (losses(megalith.folder / file) for file in ("one", "two"))
    assert len(two) == 3 and two == pytest.approx(one, rel=1e-4)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_killed_rank_is_named_before_the_launcher_ends_the_rest(start, name):
    run = start(LAUNCHERS[name](), **ENDLESS)
    run.await_training()
    ranks = run.ranks()
    os.kill(ranks[1], signal.SIGKILL)
    assert run.process.wait(60) != 0
    (report,) = errors(run.log)
    assert report.startswith("error: rank 1 (") and "SIGKILL" in report
    assert not any(map(alive, ranks))
