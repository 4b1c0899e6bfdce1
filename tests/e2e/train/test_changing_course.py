"""A run changes its blend, its length, its schedule or its context, and carries on."""

import json
import math
import random
import shutil
import struct

import pytest
from support.runs import LLAMA, edit_json, latest, resume, rows, saved, steps, tiny
from support.token_files import write_token_file

LENGTH, BATCH = 4, 4
SIZES = {"a": 23, "b": 37, "c": 12, "d": 50}
FIRST = {name: 64 * i for i, name in enumerate(SIZES)}
LAYOUTS = [
    "",
    "--nproc-per-node 2 --zero-stage 3",
    "--nproc-per-node 2 --pipeline-model-parallel-size 2",
    "--nproc-per-node 2 --tensor-model-parallel-size 2 --no-async-save",
]
# Adam's first moment is then the last gradient, whose rows show the tokens that the step read.
WATCHED = {
    "vocab_size": 256 * LENGTH,
    "seq_length": LENGTH,
    "micro_batch_size": 1,
    "global_batch_size": BATCH,
    "untie_embeddings_and_output_weights": True,
    "adam_beta1": 0,
    "hidden_dropout": 0,
    "lr_decay_style": "constant",
    "save": "run",
    "save_interval": 1,
    "split": "1",
}


@pytest.fixture(autouse=True)
def sources(megalith, text):
    """No token occurs twice, and each document is one sample."""
    for name, size in SIZES.items():
        documents = [
            range(LENGTH * n, LENGTH * (n + 1)) for n in range(FIRST[name], FIRST[name] + size)
        ]
        write_token_file(megalith.folder / name, documents)


def documents_read(megalith, step):
    (path,) = (megalith.folder / f"run/iter_{step:07}").glob("optimizer*.safetensors")
    data = path.read_bytes()
    size = struct.unpack_from("<Q", data)[0]
    entry = json.loads(data[8 : 8 + size])["exp_avg.tokens.weight"]
    count, width = entry["shape"]
    values = struct.unpack_from(f"<{count * width}f", data, 8 + size + entry["data_offsets"][0])
    return {row // LENGTH for row in range(count) if any(values[row * width : (row + 1) * width])}


@pytest.mark.parametrize("seed", range(3))
def test_no_change_repeats_a_sample_early_or_skips_one(megalith, seed):
    draw, done = random.Random(seed), 0
    every = {name: set(range(FIRST[name], FIRST[name] + size)) for name, size in SIZES.items()}
    unseen = {name: set(documents) for name, documents in every.items()}
    blend, passes, doubles = {"a": 1, "b": 2}, 0, 0
    for launch in range(10):
        end = done + draw.randint(2, 8)
        paths = [word for name, weight in blend.items() for word in (weight, name)]
        words = resume() if launch else tiny(**WATCHED, data_path=None, train_iters=None)
        length = end + (draw.choice([0, 1, 1000]) if launch else 0)
        flags = ["--data-path", *paths, "--train-iters", length, "--exit-interval", end]
        megalith(*words, *flags, *draw.choice(LAYOUTS).split())

        counts = dict.fromkeys(SIZES, 0)
        for step in range(done + 1, end + 1):
            read = documents_read(megalith, step)
            doubles += BATCH - len(read)  # A pass may end and begin again within a step.
            for name in SIZES:
                own = read & every[name]
                counts[name] += len(own)
                repeated, unseen[name] = own - unseen[name], unseen[name] - own
                if repeated:  # The last document has no token after it, and is no sample.
                    assert len(unseen[name]) <= 1 + doubles, (step, name)
                    unseen[name], passes = every[name] - repeated, passes + 1
        for name, count in counts.items():
            share = blend.get(name, 0) / sum(blend.values())
            assert count == pytest.approx(
                share * BATCH * (end - done), abs=2 + doubles if share else 0
            )
        done = end
        if draw.random() < 0.7:
            kept = draw.choice(list(blend))
            blend = {
                name: draw.randint(1, 5) for name in SIZES if name == kept or draw.random() < 0.5
            }
    assert passes >= 3 and doubles <= 3


def test_a_checkpoint_with_no_places_has_them_worked_out(megalith):
    megalith(*tiny(**WATCHED, data_path=[1, "a", 2, "b"], train_iters=6))
    edit_json(
        latest(megalith.folder / "run") / "megalith.json", lambda it: it.pop("training_blend")
    )
    megalith(*resume(), "--data-path", 1, "a", 1, "b", 1, "d", "--train-iters", 12)
    assert len(set().union(*(documents_read(megalith, step) for step in range(1, 13)))) == 48


def test_a_file_that_has_changed_is_no_new_source(megalith):
    megalith(*tiny(**WATCHED, data_path=[1, "a", 2, "b"], train_iters=2))
    write_token_file(megalith.folder / "a", [range(40)])
    assert "a is not as that run found it" in megalith.error(*resume(), "--train-iters", 4)
    assert "not that run's" in megalith.error(*resume(), "--train-iters", 4, "--data-path", "d")


def test_validation_stays_the_same_and_is_given_by_source(megalith):
    frozen = {
        **WATCHED,
        "lr": 0,
        "weight_decay": 0,
        "split": "3,1",
        "eval_interval": 2,
        "eval_iters": 2,
    }
    megalith(
        *tiny(
            **frozen | {"save": "whole"},
            data_path=[3, "a", 1, "d"],
            train_iters=4,
            metrics_file="whole.jsonl",
        )
    )
    first = tiny(
        **frozen,
        data_path=[3, "a", 1, "d"],
        train_iters=4,
        phase_transition_iterations=2,
        metrics_file="m",
    )
    assert megalith.json(*first)["stop_reason"] == "phase-transition"
    layout = ["--nproc-per-node", "4", "--pipeline-model-parallel-size", "2"]
    log = megalith(*resume(), "--data-path", 1, "a", 5, "b", "--metrics-file", "m", *layout).stderr
    assert "1 of its 2 data sets go on from their places, and 1 is new" in log

    def validations(name):
        return [row for row in rows(megalith.folder / name) if "validation_loss" in row]

    assert len(validations("m")) == 2
    for ours, theirs in zip(validations("m"), validations("whole.jsonl"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
        by_source = 0.75 * ours["validation_loss/a"] + 0.25 * ours["validation_loss/d"]
        assert ours["validation_loss"] == pytest.approx(by_source, rel=1e-5)
        assert ours["validation_loss/a"] != ours["validation_loss/d"]
    megalith(*resume(), "--train-iters", 6, "--held-out-data-path", "b", "d", "--metrics-file", "m")
    assert "validation_loss/b" in validations("m")[-1]


def rates(megalith):
    return [row["learning_rate"] for row in steps(megalith.folder / "m")]


def test_a_cool_down_begins_at_the_present_rate_and_survives_a_restart(megalith):
    first = {"lr": 1e-3, "lr_warmup_iters": 2, "lr_decay_style": "cosine", "lr_decay_iters": 22}
    megalith(*tiny(**first, train_iters=22, exit_interval=12, save="run", metrics_file="m"))
    # The old flags come along, as they do in a job file.
    cool = [*resume(), "--lr", 1e-3, "--lr-warmup-iters", 2]
    cool += ["--lr-decay-style", "linear", "--train-iters", 16]
    log = megalith(*cool, "--reschedule", "--metrics-file", "m", "--exit-interval", 14).stderr
    assert "learning rate: 0.0005 before this resume, 0.0005 now, and 0 at the last step" in log
    megalith(*cool, "--reschedule", "--metrics-file", "m")
    assert rates(megalith)[12:] == pytest.approx([5e-4, 3.75e-4, 2.5e-4, 1.25e-4])


def test_a_new_warm_up_starts_from_the_present_step(megalith):
    megalith(*tiny(lr=1e-3, min_lr=1e-4, train_iters=4, save="run", metrics_file="m"))
    shutil.copytree(megalith.folder / "run", megalith.folder / "other", symlinks=True)
    megalith(*resume(), "--train-iters", 9, "--lr-warmup-iters", 2, "--metrics-file", "m")
    assert rates(megalith)[4:] == pytest.approx([1e-4, 5.5e-4, 1e-3, 7e-4, 4e-4])
    assert "jumps from 0.0001 to 0.0006" in megalith(*resume("other"), "--train-iters", 9).stderr


@pytest.mark.parametrize("batch", [2, 8])
@pytest.mark.parametrize("length", ["--train-iters", "--train-samples"])
def test_a_cool_down_at_another_batch_ends_with_the_run(megalith, batch, length):
    first = {"lr": 1e-3, "global_batch_size": 4, "train_iters": 20, "exit_interval": 10}
    megalith(*tiny(**first, save="run", metrics_file="m"))
    end = 14 if length == "--train-iters" else 40 + 4 * batch
    cool = ["--reschedule", "--global-batch-size", batch, length, end, "--exit-interval", 12]
    megalith(*resume(), *cool, "--metrics-file", "m")
    assert "before this resume" not in megalith(*resume(), "--metrics-file", "m").stderr
    assert rates(megalith)[10:] == pytest.approx([5e-4, 3.75e-4, 2.5e-4, 1.25e-4])


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_in_epochs_cools_down_from_its_own_rate(megalith, is_old):
    first = WATCHED | {"lr": 1e-3, "lr_decay_style": "linear", "epochs": 2, "exit_interval": 6}
    megalith(*tiny(**first, data_path="d", train_iters=None, metrics_file="m"))
    if is_old:
        manifest = latest(megalith.folder / "run") / "megalith.json"
        edit_json(manifest, lambda it: (it.pop("training_blend"), it.pop("epoch_samples")))
    cool = ["--reschedule", "--train-iters", 9, "--data-path", "d", "b"]
    megalith(*resume(), *cool, "--metrics-file", "m")
    assert rates(megalith)[6:] == pytest.approx([7.5e-4, 5e-4, 2.5e-4])


def test_a_finished_schedule_does_not_go_on_at_no_rate(megalith):
    megalith(*tiny(lr=1e-3, train_iters=2, save="run", metrics_file="m"))
    more = [*resume(), "--reschedule", "--train-iters", 4, "--metrics-file", "m"]
    assert "would stay there; add --lr" in megalith.error(*more)
    megalith(*more, "--lr", 1e-3)
    assert rates(megalith)[2:] == pytest.approx([1e-3, 5e-4])


def test_a_decoupled_rate_cools_down_from_where_it_is(megalith):
    first = {"lr": 1e-3, "min_lr": 5e-4, "decoupled_lr": 1e-2, "decoupled_min_lr": 0}
    megalith(*tiny(**first, exit_interval=4, save="run"))
    log = megalith(*resume(), "--reschedule", "--train-iters", 6).stderr
    assert "decoupled learning rate: 0.005 before this resume, 0.005 now, and 0 at" in log


def test_z_loss_and_a_decoupled_rate_are_the_same_on_tensor_ranks(megalith):
    words = tiny(z_loss=0.1, lr=1e-2, decoupled_lr=1e-1)
    one = megalith.json(*words)["loss"]
    split = megalith.json(*words, "--nproc-per-node", 2, "--tensor-model-parallel-size", 2)["loss"]
    assert split == pytest.approx(one, rel=1e-4) != megalith.json(*words, "--z-loss", 0)["loss"]


def test_validation_data_may_move_as_the_blend_changes(megalith):
    frozen = WATCHED | {"lr": 0, "weight_decay": 0, "split": "3,1", "eval_interval": 1}
    megalith(*tiny(**frozen, data_path=[3, "a", 1, "d"], train_iters=2, metrics_file="m"))
    (megalith.folder / "moved").mkdir()
    for path in list(megalith.folder.glob("[ad].*")):
        path.rename(megalith.folder / "moved" / path.name)
    blend = ["--data-path", 1, "b", 1, "moved/d", 1, "moved/a", 1, "moved/a"]
    log = megalith(*resume(), *blend, "--train-iters", 4, "--metrics-file", "m").stderr
    assert "has the same tokens twice" in log
    # The weights are frozen, and each validation is one whole pass.
    found = [row["validation_loss"] for row in rows(megalith.folder / "m") if "loss" not in row]
    assert found == [found[0]] * 4


def test_an_edited_model_config_is_not_dropped(megalith):
    megalith(*tiny(save="run", train_iters=2), *LLAMA.split())
    shutil.copy(latest(megalith.folder / "run") / "config.json", megalith.folder / "edited.json")
    edit_json(megalith.folder / "edited.json", lambda it: it.update(rope_theta=5e5))
    longer = ["--model-config", "edited.json", "--max-position-embeddings", 64]
    assert "such as --rotary-base" in megalith.error(*resume(), *longer)


def test_a_longer_context_is_saved_and_resumed(megalith):
    megalith(*tiny(save="run", train_iters=2), *LLAMA.split())
    assert "contradicts" in megalith.error(*resume(), "--rotary-base", 5e5, "--train-iters", 4)
    assert "a new --rotary-base" in megalith.error(*resume(), "--seq-length", 64)
    longer = [*resume(), "--seq-length", 64, "--rotary-base", 5e5, "--train-iters", 6]
    assert (
        "the context is 64 positions (it was 32)" in megalith(*longer, "--exit-interval", 4).stderr
    )
    assert math.isfinite(megalith.json(*longer)["loss"])
    config = json.loads((latest(megalith.folder / "run") / "config.json").read_text())
    assert (config["rope_theta"], config["max_position_embeddings"]) == (5e5, 64)
    assert saved(megalith.folder / "run") == [2, 4, 6]
