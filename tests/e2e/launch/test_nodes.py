"""Jobs on several hosts, whose links are slowed and cut, and whose nodes are lost for good."""

import os
import re
import signal
from contextlib import suppress

import pytest
from support import namespaces
from support.jobs import ENDLESS, job, wait_until
from support.namespaces import run_on
from support.runs import losses, saved

pytestmark = pytest.mark.usefixtures("text")

TWO_SECONDS = 2 / 60


@pytest.fixture
def hosts(megalith):
    if not namespaces.are_allowed():
        pytest.skip("this machine allows no user namespaces")
    with namespaces.hosts_in(megalith.folder / "hosts", 3) as made:
        yield made


@pytest.fixture
def start_nodes(start, hosts):
    def start_nodes(count, **changes):
        words = job(**{"nnodes": count, "nproc_per_node": 2, "master_addr": "10.9.0.1", **changes})
        return [start([*words, "--node-rank", i], inside=hosts[i]) for i in range(count)]

    return start_nodes


def slow_down(host):
    run_on(host, "tc qdisc add dev wire root tbf rate 20mbit burst 16k latency 2s")


def assert_trained_as_one(megalith, **changes):
    megalith(*job(metrics_file="one", **changes))
    assert losses(megalith.folder / "many") == pytest.approx(
        losses(megalith.folder / "one"), rel=1e-4
    )


def test_two_hosts_train_and_save_together_over_a_slow_link(megalith, hosts, start_nodes):
    slow_down(hosts[1])
    first, second = start_nodes(2, metrics_file="many", save="run", save_interval=1)
    assert "over Gloo by TCP on 10.9.0.1" in first.end(0) and second.end(0) == ""
    assert saved(megalith.folder / "run") == [1, 2, 3]
    assert_trained_as_one(megalith)


def test_a_cut_link_ends_both_hosts(hosts, start_nodes):
    first, second = start_nodes(2, **ENDLESS, distributed_timeout_minutes=TWO_SECONDS)
    first.await_training()
    run_on(hosts[1], "ip link set wire down")
    assert re.match(r"error: rank [23] \(host1, .*the link is cut", first.error())
    assert "fell silent too" in first.error()
    assert re.match(r"error: rank 0 \(host0, .*the link is cut", second.error())


ELASTIC = {"train_iters": 60, "lr": 0.01, "save": "run", "save_interval": 5, "metrics_file": "many"}


def end_node(node):
    for pid in [node.pid, *node.ranks()]:
        with suppress(ProcessLookupError):  # A rank dies with its supervisor.
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(("lost", "is_cut"), [(0, False), (2, False), (0, True), (1, True)])
def test_the_nodes_that_are_left_go_on(megalith, hosts, start_nodes, lost, is_cut):
    slow_down(hosts[1])
    nodes = start_nodes(3, **ELASTIC, nnodes="2:3", zero_stage=1, distributed_timeout_minutes=0.1)
    wait_until(lambda: saved(megalith.folder / "run"))
    if is_cut:
        run_on(hosts[lost], "ip link set wire down")
        assert "only 1 node came" in nodes.pop(lost).end(2)
    else:
        end_node(nodes.pop(lost))
    for node in nodes:
        assert "the job runs on 2 of its 3 nodes" in node.end(0)
    assert "ranks: 4 " in nodes[0].log
    assert_trained_as_one(megalith, train_iters=60, lr=0.01)


def test_a_node_that_cannot_share_the_batch_is_left_over(megalith, start_nodes):
    nodes = start_nodes(3, **ELASTIC | {"train_iters": 3}, nnodes="1:3", global_batch_size=8)
    assert "left over" in nodes[2].end(0) and "ranks: 4 " in nodes[0].end(0)
    assert_trained_as_one(megalith, lr=0.01, global_batch_size=8)


def test_a_micro_batch_is_lowered_for_the_nodes_that_there_are(megalith, start_nodes):
    batches = {"train_iters": 3, "global_batch_size": 12, "micro_batch_size": 2}
    nodes = start_nodes(2, **ELASTIC | batches, nnodes="1:2")
    assert "ranks: 4 " in nodes[0].end(0)
    assert_trained_as_one(megalith, lr=0.01, **batches)


def test_a_first_node_that_comes_back_resumes_the_job(megalith, hosts, start_nodes):
    flags = ELASTIC | {"train_iters": 100, "nnodes": "1:2"}
    first, second = start_nodes(2, **flags)
    wait_until(lambda: saved(megalith.folder / "run"))
    os.kill(second.pid, signal.SIGSTOP)
    end_node(first)
    first.process.wait()
    again = start_nodes(1, **flags)[0]
    run_on(hosts[0], "timeout 60 sh -c 'until ss -lt | grep -q LISTEN; do sleep 0.05; done'")
    os.kill(second.pid, signal.SIGCONT)
    assert "resuming run/iter_" in again.end(0) and "ranks: 4 " in again.log


def test_each_new_checkpoint_refills_the_restarts(megalith, start):
    run = start(
        job(**ENDLESS, save="run", save_interval=5, keep_last=2, nproc_per_node=2, max_restarts=1)
    )
    for restart in range(3):
        wait_until(
            lambda restart=restart: (
                run.log.count("ranks: 2") > restart and "saved " in run.log.split("ranks: 2")[-1]
            )
        )
        os.kill(run.ranks()[1], signal.SIGKILL)
    wait_until(lambda: run.log.count("restart 1 of 1") == 3)


def test_a_lone_ranks_death_is_reported(start):
    run = start(job(**ENDLESS))
    run.await_training()
    run.process.kill()
    wait_until(lambda: "error" in run.log)
    assert re.match(rf"error: rank 0 \(.*{run.pid}\) in step \d+: killed by SIGKILL", run.error(-9))
