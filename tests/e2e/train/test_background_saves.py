"""Saves in the background equal those that block, and a damaged checkpoint is skipped."""

import pytest
from support.jobs import job
from support.runs import contents, latest, resume, saved, tiny

pytestmark = pytest.mark.usefixtures("text")


@pytest.mark.parametrize(
    "layout",
    [
        "--bf16",
        "--nproc-per-node 3",
        "--nproc-per-node 2 --zero-stage 3 --offload-optimizer --offload-param --bf16",
        "--nproc-per-node 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2",
        "--nproc-per-node 2 --zero-stage 1 --bf16 --fp8-format hybrid --fp8-param-gather",
        # Past 16 ranks, shards reach their writer through other ranks.
        "--nproc-per-node 18 --zero-stage 1 --global-batch-size 18",
    ],
)
def test_they_hold_the_same_bytes(megalith, layout):
    words = [*job(save="ahead", save_interval=1, train_iters=2, lr=0.01), *layout.split()]
    assert "in the background" in megalith(*words).stderr
    assert "in the background" not in megalith(*words, "--save", "still", "--no-async-save").stderr
    for step in ("iter_0000001", "iter_0000002"):
        assert contents(megalith.folder / "ahead" / step) == contents(
            megalith.folder / "still" / step
        )


def test_the_plan_counts_the_snapshot(megalith):
    flags = job(save="run", save_interval=1, nproc_per_node=2)[1:]
    planned = megalith.json("plan", *flags)["ranks"]
    assert [rank["peak_bytes"] for rank in planned] == megalith.json("train", *flags)["peak_bytes"]
    blocking = megalith.json("plan", *flags, "--no-async-save")["ranks"]
    assert planned[0]["snapshot_bytes"] > 0 == blocking[0]["snapshot_bytes"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "pattern", ["model*.safetensors", "optimizer*.safetensors", "*h.json", "config.json"]
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(megalith, pattern, ranks):
    run, layout = megalith.folder / "run", ["--nproc-per-node", ranks]
    megalith(*job(save="run", save_interval=2, train_iters=6), *layout)
    whole = contents(latest(run))
    next(latest(run).glob(pattern)).write_bytes(whole[next(latest(run).glob(pattern)).name][:200])
    log = megalith(*resume(), *layout).stderr
    assert (
        "warning: the latest checkpoint is damaged, so the run goes back to run/iter_0000004" in log
    )
    assert contents(latest(run)) == whole and saved(run / "damaged-1") == [6]


def test_nothing_moves_if_every_checkpoint_is_damaged(megalith):
    megalith(*tiny(save="run", save_interval=4))
    for path in megalith.folder.glob("run/iter_*/model*.safetensors"):
        path.write_bytes(b"")
    assert "iter_0000008" in megalith.error(*resume())
    assert saved(megalith.folder / "run") == [4, 8]
