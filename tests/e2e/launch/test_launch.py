"""Ranks start, meet and end together, and a fault gets one report that names it."""

import contextlib
import os
import random
import re
import resource
import signal
import socket
from pathlib import Path

import pytest
from support.jobs import ENDLESS, alive, errors, free_port, job, rank_variables, wait_until
from support.runs import losses, saved

pytestmark = pytest.mark.usefixtures("text")

TWO_SECONDS = 2 / 60


def start_by_hand(start, words, size, port=None):
    port = port or free_port()
    return [start(words, rank_variables(rank, size, port)) for rank in range(size)]


def assert_trained_as_one(folder, name):
    assert losses(folder / name) == pytest.approx(losses(folder / "one"), rel=1e-4)


def test_ranks_train_as_one_and_speak_as_one(megalith):
    megalith(*job(metrics_file="one"))
    done = megalith(*job(nproc_per_node=3, metrics_file="three"), env={"OMP_NUM_THREADS": ""})
    assert_trained_as_one(megalith.folder, "three")
    assert len(done.stdout.splitlines()) == done.stderr.count("device: ") == 1
    assert "ranks: 3 (megalith), over Gloo by TCP on 127.0.0.1" in done.stderr
    threads = int(re.search(r"(\d+) threads? \(.*shared by 3 ranks\)", done.stderr)[1])
    assert threads <= max(1, len(os.sched_getaffinity(0)) // 3)


def sockets_of(pid):
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(path))
    return {link[8:-1] for link in links if link.startswith("socket:")}


def test_one_rank_opens_no_socket_and_one_node_only_loopback(start):
    one, two = (start(job(**ENDLESS, nproc_per_node=n)) for n in (1, 2))
    one.await_training()
    two.await_training()
    assert sockets_of(one.pid) <= sockets_of(os.getpid())
    assert len(list(Path(f"/proc/{one.pid}/task").iterdir())) == 1
    ours = set().union(*map(sockets_of, two.ranks()))
    lines = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*")).splitlines()
    addresses = {row[1].split(":")[0] for row in map(str.split, lines) if row[9] in ours}
    assert addresses == {"0100007F"}


@pytest.mark.parametrize(
    "victim, sent, what",
    [
        (1, signal.SIGKILL, "killed by SIGKILL"),
        (0, signal.SIGKILL, "killed by SIGKILL"),
        (2, signal.SIGSEGV, "killed by SIGSEGV"),
        (1, signal.SIGSTOP, "stopped by SIGSTOP"),
        (0, signal.SIGSTOP, "stopped by SIGSTOP"),
    ],
)
def test_a_lost_rank_is_named_and_none_is_left(start, victim, sent, what):
    minutes = TWO_SECONDS if sent == signal.SIGSTOP else None
    run = start(job(**ENDLESS, nproc_per_node=3, distributed_timeout_minutes=minutes))
    run.await_training()
    ranks = run.ranks()
    os.kill(ranks[victim], sent)
    who = rf"rank {victim} \({re.escape(socket.gethostname())}, pid {ranks[victim]}\) in step \d+"
    assert re.match(rf"error: {who}: {what}.*Meanwhile rank", run.error())
    assert sent != signal.SIGSTOP or "waited in the all-reduce" in run.error()
    assert not any(map(alive, ranks))


@pytest.mark.parametrize(
    "victim, sent, what",
    [
        (0, signal.SIGKILL, "likely killed by SIGKILL"),
        (2, signal.SIGKILL, "likely killed by SIGKILL"),
        (0, signal.SIGSEGV, "killed by SIGSEGV"),
    ],
)
def test_with_no_supervisor_one_of_the_others_names_it(start, victim, sent, what):
    ranks = start_by_hand(start, job(**ENDLESS), 3)
    ranks[0].await_training()
    ranks[victim].process.send_signal(sent)
    logs = [rank.end(-sent if rank is ranks[victim] else 1) for rank in ranks]
    (report,) = errors("".join(logs))
    assert report.startswith(f"error: rank {victim} (") and what in report


def test_ranks_die_with_their_parent(start):
    run = start(job(**ENDLESS, nproc_per_node=2))
    run.await_training()
    ranks = run.ranks()
    assert len(ranks) == 2
    os.kill(ranks[1], signal.SIGSTOP)
    run.process.kill()
    wait_until(lambda: not any(map(alive, ranks)))


def test_a_signal_is_passed_on_and_the_parent_waits_for_the_save(start, megalith):
    run = start(job(**ENDLESS, nproc_per_node=2, save="run"))
    run.await_training()
    run.process.terminate()
    log = run.end(128 + signal.SIGTERM)
    assert errors(log) == [] and log.count("stopping;") == 1
    assert saved(megalith.folder / "run")


@pytest.mark.parametrize(
    "change, words",
    [({"data_path": "gone.txt"}, "gone.txt does not exist"), ({"lrr": 1}, "unknown flag --lrr")],
)
def test_a_refusal_of_all_ranks_is_printed_once(megalith, start, change, words):
    assert megalith.error(*job(nproc_per_node=3, **change)).startswith(f"error: {words}")
    (report,) = errors("".join(rank.end(2) for rank in start_by_hand(start, job(**change), 3)))
    assert report.startswith(f"error: {words}")


def test_a_refusal_of_one_rank_ends_the_others(start):
    port = free_port()
    first = start(job(), rank_variables(0, 2, port))
    second = start(job(data_path="gone.txt"), rank_variables(1, 2, port))
    assert re.match(r"error: rank 1 \(.*gone.txt does not exist", first.error(2))
    assert second.end(2) == ""


def node(rank, port, **changes):
    return job(nnodes=2, node_rank=rank, master_addr="127.0.0.1", master_port=port, **changes)


def test_a_node_that_never_joins_is_named(start):
    hurry = {"distributed_timeout_minutes": 1.5 / 60, "nproc_per_node": 2}
    first, second = (start(node(rank, free_port(), **hurry)) for rank in (0, 1))
    assert "[rendezvous-timeout]: node 1 (ranks 2-3) did not join" in first.error(2)
    assert "did not find rank 0 at 127.0.0.1 port" in second.error(2)


def test_strangers_and_a_second_job_do_no_harm(megalith, start):
    port = free_port()
    first = start(node(0, port, **ENDLESS))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listens)
    noise = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(4096),
        b"\x89MGL" + b"\xff" * 9,
    ]
    with contextlib.ExitStack() as stack:
        for data in noise:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
        assert "has 2 ranks, not 4" in megalith.error(*node(1, port, nproc_per_node=2))
        second = start(node(1, port, **ENDLESS))
        first.await_training()
    assert f"[port-in-use]: port {port} " in megalith.error(*node(0, port))
    assert "another job is running there" in megalith.error(*node(1, port))
    assert "[port-in-use]" in megalith.error(*job(), env=text_of(rank_variables(0, 2, port)))
    first.process.terminate()
    assert errors(first.end(128 + signal.SIGTERM) + second.end(128 + signal.SIGTERM)) == []


def test_a_caller_waits_while_rank_0_has_no_descriptor_for_it(start):
    port = free_port()
    first, _ = start_by_hand(start, job(**ENDLESS), 2, port)
    first.await_training()
    limits = resource.prlimit(first.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(first.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with socket.create_connection(("127.0.0.1", port), timeout=0.3) as caller:
        with pytest.raises(TimeoutError):
            caller.recv(1)
        resource.prlimit(first.process.pid, resource.RLIMIT_NOFILE, limits)
        caller.settimeout(30)
        assert caller.recv(4, socket.MSG_WAITALL) == b"\x89MGL"


def text_of(variables):
    return {name: str(value) for name, value in variables.items()}


def test_two_jobs_whose_launchers_hold_neighbouring_ports(start):
    with contextlib.ExitStack() as stack:
        held = []
        while len(held) < 2:
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0)))]
            port = held[0].getsockname()[1]
            with contextlib.suppress(OSError):
                held.append(stack.enter_context(socket.create_server(("127.0.0.1", port + 1))))
        jobs = [start_by_hand(start, job(train_iters=3 + i), 2, port + i) for i in (0, 1)]
        for i, (first, second) in enumerate(jobs):
            assert f"\niteration {3 + i}, loss" in first.end(0) and second.end(0) == ""
        assert held[0].accept()[0].recv(1) == b""  # Nothing was said to the launcher.


def test_slurms_and_deepspeeds_ways_to_say_the_rank(start):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
    step["SLURM_STEP_NODELIST"] = "n[07]"
    ranks = [start([f"--local_rank={r}", *job()], {**step, "SLURM_PROCID": r}) for r in (0, 1)]
    assert "ranks: 2 (srun)" in ranks[0].end(0) and ranks[1].end(0) == ""


def test_what_cannot_be_launched_is_refused_with_the_way_out(megalith):
    (megalith.folder / "hosts").write_text("a slots=8\nb slots=8\n")
    log = megalith("train", "--hostfile", "hosts", "--mock-data", status=2).stderr
    line = "train --mock-data --nnodes 2 --node-rank 1 --nproc-per-node 8 --master-addr a\n"
    assert "\n  on b: " in log and log.endswith(line)


def test_a_line_that_names_nccl_runs_on_the_cpu_with_a_warning(megalith):
    log = megalith(*job(nproc_per_node=2, distributed_backend="nccl")).stderr
    assert "warning: --distributed-backend nccl needs GPUs" in log
    assert "over Gloo" in log
