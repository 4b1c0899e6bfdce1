"""Adapters' checkpoints, the best checkpoint, and a target for the loss."""

import json
import math
import shlex
import shutil
import struct

import pytest
from support.runs import contents, edit_json, latest, resume, rows, saved, tiny
from support.serving import serving

TUNE = ["--data-path", "text.txt", "--train-iters", 4, "--micro-batch-size", 2, "--lr", 0.01]
LORA = ["train", "--load", "run", *TUNE, "--lora-rank", 2]


def evaluations(path):
    return {r["iteration"]: r["validation_loss"] for r in rows(path) if "validation_loss" in r}


def weights_of(folder):
    """Every number of a model that is all in fp32 or all in bf16."""
    data = (folder / "model.safetensors").read_bytes()
    data = data[8 + int.from_bytes(data[:8], "little") :]
    if "bfloat16" in (folder / "config.json").read_text():
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return struct.unpack(f"<{len(data) // 4}f", data)


@pytest.fixture
def adapter(megalith, checkpoint):
    return megalith.folder / megalith.json(*LORA, "--save", "out")["checkpoint"]


def test_an_adapter_is_small_and_finds_its_base_from_anywhere(megalith, checkpoint, adapter):
    assert not list(adapter.glob("model*"))
    size = (adapter / "adapter_model.safetensors").stat().st_size
    assert size < next(checkpoint.glob("model*.safetensors")).stat().st_size / 4
    shutil.move(adapter, megalith.folder / "moved")
    megalith("convert", "--load", "moved", "--merge-lora", "--save", "merged")
    base, unmerged, merged = (
        megalith.json("eval", "--load", model, "--data-path", "text.txt")["loss"]
        for model in (checkpoint, "moved", "merged")
    )
    assert merged == pytest.approx(unmerged, abs=1e-5)
    assert unmerged < base - 0.01
    words = ["--prompt", "The ", "--temperature", 0, "--max-new-tokens", 8]
    texts = [
        megalith.json("generate", "--load", model, *words)["tokens"]
        for model in ("moved", "merged")
    ]
    assert texts[0] == texts[1]


def test_the_closing_commands_run(megalith, checkpoint):
    lines = megalith(*LORA, "--save", "my out").stderr.splitlines()
    commands = [line.split(": ", 1)[1] for line in lines if line.startswith(("to try", "to serve"))]
    to_try, to_serve = map(shlex.split, commands)
    megalith(*to_try[1:])
    with serving(megalith, *to_serve[2:]) as server:
        assert server.complete(prompt="a")["choices"]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["train", *TUNE, "--lora-rank", 2], "add --load"),
        (["train", "--load", "run", *TUNE, "--lora-alpha", 2], "add --lora-rank"),
        ([*LORA, "--lora-target-modules", "q_proj"], "c_attn, c_fc, c_proj"),
        ([*LORA, "--save", "run"], "already holds checkpoints"),
        (["train", "--load", "out", "--lora-rank", 4], "differs from the loaded adapter's"),
        (["convert", "--load", "out", "--save", "x"], "add --merge-lora"),
        (["convert", "--load", "run", "--save", "x", "--merge-lora"], "is no adapter"),
        ([*LORA, "--split", "1,0,0", "--keep-best"], "needs validation data"),
    ],
)
def test_refusals_give_the_way_out(megalith, adapter, words, advice):
    assert advice in megalith.error(*words)


def test_a_lost_base_and_a_damaged_adapter_are_named(megalith, checkpoint, adapter):
    evaluate = ["eval", "--load", "out", "--data-path", "text.txt"]
    checkpoint.rename(megalith.folder / "elsewhere")
    assert "correct base_model_name_or_path" in megalith.error(*evaluate)
    edit_json(
        adapter / "adapter_config.json", lambda c: c.update(base_model_name_or_path="elsewhere")
    )
    megalith(*evaluate)
    tensors = adapter / "adapter_model.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"\x7f")
    assert "checksum" in megalith.error(*evaluate)


def test_the_best_checkpoint_outlives_pruning_and_a_resume(megalith, text):
    # The validation text is so unlike the training text that its loss soon rises.
    (text.parent / "other.txt").write_text("ZQXJ an 0123456789 " * 30)
    words = tiny(data_path=None, train_data_path=text, valid_data_path="other.txt", lr=0.01)
    words += ["--train-iters", 24, "--eval-interval", 2, "--save-interval", 8, "--keep-last", 1]
    result = megalith.json(*words, "--keep-best", "--save", "whole", "--metrics-file", "m")
    losses = evaluations(text.parent / "m")
    best = min(losses, key=losses.get)
    assert best < 16
    assert result["best_validation_loss"] == losses[best]
    assert saved(text.parent / "whole") == [best, 24]
    manifest = text.parent / result["best_checkpoint"] / "megalith.json"
    assert json.loads(manifest.read_text())["iteration"] == best

    megalith(*words, "--keep-best", "--save", "run", "--exit-interval", 17)
    megalith(*resume())
    assert contents(text.parent / "run/best") == contents(text.parent / "whole/best")
    assert contents(latest(text.parent / "run")) == contents(latest(text.parent / "whole"))


def test_a_run_stops_at_its_target(megalith, text):
    words = tiny(lr=0.01, train_iters=12, eval_interval=2, start_eval_at_iter=3, metrics_file="m")
    missed = megalith(*words, "--target-validation-loss", 0.01)
    assert "without reaching" in missed.stderr
    losses = evaluations(text.parent / "m")
    assert list(losses) == [4, 6, 8, 10, 12]
    result = megalith.json(*words, "--target-validation-loss", losses[8] + 1e-6, "--save", "run")
    assert (result["iteration"], result["reached_target"]) == (8, True)
    assert saved(text.parent / "run") == [8]
    assert "without reaching" not in megalith(*resume(), "--train-iters", 8).stderr


def test_a_better_checkpoint_leaves_the_end_of_an_earlier_start(megalith, text):
    megalith(*tiny(lr=0.01, train_iters=3, eval_interval=3, keep_best=True, save="run"))
    megalith(*resume(), "--train-iters", 9)
    assert saved(text.parent / "run") == [3, 9]
    assert (text.parent / "run/best").resolve().name == "iter_0000009"


@pytest.mark.usefixtures("checkpoint")
def test_a_merge_keeps_what_the_adapter_learnt(megalith):
    def loss(model):
        return megalith.json("eval", "--load", model, "--data-path", "text.txt")["loss"]

    def merge(adapter, folder, *flags):
        done = megalith(
            "convert", "--load", adapter, "--merge-lora", "--save", folder, *flags, "--json"
        )
        return json.loads(done.stdout), done.stderr

    megalith("convert", "--load", "run", "--bf16", "--save", "bf16")
    megalith("train", "--load", "bf16", *TUNE[:-1], 1e-4, "--lora-rank", 2, "--save", "small")
    result, log = merge("small", "kept")
    assert (result["type"], result["rounding_error"]) == ("fp32", 0) and "rounding to bf16" in log
    gain = loss("bf16") - loss("small")
    assert loss("bf16") - loss("kept") == pytest.approx(gain, rel=0.01) and gain > 0

    result, log = merge("small", "rounded", "--bf16")
    assert result["type"] == "bf16" and "warning: rounding to bf16" in log
    base, kept, rounded = (
        weights_of(megalith.folder / name) for name in ["bf16", "kept", "rounded"]
    )
    error = math.dist(rounded, kept) / math.dist(kept, base)
    assert result["rounding_error"] == pytest.approx(error, rel=1e-4) and error > 0.1

    megalith("convert", "--load", "run", "--fp16", "--save", "fp16")
    megalith("train", "--load", "fp16", *TUNE, "--lora-rank", 2, "--save", "large")
    result, _ = merge("large", "narrow")
    assert result["type"] == "fp16" and 0 < result["rounding_error"] < 0.01
