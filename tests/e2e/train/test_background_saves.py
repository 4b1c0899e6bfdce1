"""Saves in the background equal those that block, and a damaged checkpoint is skipped."""

import json

import pytest
from support.jobs import job
from support.runs import await_steps, contents, latest, resume, running, saved, tiny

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


@pytest.mark.parametrize(
    ("name", "zeroed"), [("config.json", True), ("config.json", False), ("megalith.json", False)]
)
def test_a_small_file_of_zeros_or_a_missing_one_is_damage(megalith, name, zeroed):
    run = megalith.folder / "run"
    megalith(*tiny(save="run", save_interval=4))
    whole, path = contents(latest(run)), latest(run) / name
    path.write_bytes(bytes(len(whole[name]))) if zeroed else path.unlink()
    assert "goes back to run/iter_0000004" in megalith(*resume()).stderr
    assert contents(latest(run)) == whole and saved(run / "damaged-1") == [8]


def test_nothing_moves_for_a_slip_in_an_edit_or_to_a_checkpoint_with_no_optimizer(megalith):
    run = megalith.folder / "run"
    megalith(*tiny(save="run", save_interval=4))
    config = latest(run) / "config.json"
    whole = config.read_text()
    config.write_text(whole.replace(",", ",,", 1))
    assert "config.json" in megalith.error(*resume())
    config.write_text(whole)
    for path in run.glob("iter_0000004/optimizer*"):
        path.unlink()
    next(latest(run).glob("optimizer*.safetensors")).write_bytes(b"")
    assert "iter_0000008/optimizer" in megalith.error(*resume())
    assert saved(run) == [4, 8]


def test_going_back_does_not_undo_a_change_of_course(megalith):
    run, cool = megalith.folder / "run", ["--reschedule", "--train-iters", 6]
    megalith(*tiny(save="run", exit_interval=4))
    megalith(*resume(), *cool)
    whole = contents(latest(run))
    next(latest(run).glob("model*.safetensors")).write_bytes(b"")
    assert "changed --train-iters after iter_0000004" in megalith.error(*resume())
    megalith(*resume(), *cool)
    assert contents(latest(run)) == whole


def test_a_best_that_could_not_be_saved_does_not_replace_the_one_before(megalith):
    best = {"keep_best": True, "keep_last": 1, "eval_interval": 200, "split": "9,1", "lr": 1e-4}
    run = megalith.folder / "run"
    with running(megalith, *tiny(**best, save="run", train_iters=10**6)) as process:
        await_steps(process, 1)
        (run / ".megalith-saving-400").touch()
        log = process.communicate()[1]
    assert process.returncode == 1, log
    assert (run / "best").resolve(strict=True).name == "iter_0000200"
    assert json.loads((latest(run) / "megalith.json").read_text())["best"]["iteration"] == 200


def test_nothing_moves_if_every_checkpoint_is_damaged(megalith):
    megalith(*tiny(save="run", save_interval=4))
    for path in megalith.folder.glob("run/iter_*/model*.safetensors"):
        path.write_bytes(b"")
    assert "iter_0000008" in megalith.error(*resume())
    assert saved(megalith.folder / "run") == [4, 8]
