"""Adapters' checkpoints, the best checkpoint, and a target for the loss."""

import json
import shutil

import pytest
from support.runs import contents, edit_json, latest, resume, rows, saved, tiny

TUNE = ["--data-path", "text.txt", "--train-iters", 4, "--micro-batch-size", 2, "--lr", 0.01]
LORA = ["train", "--load", "run", *TUNE, "--lora-rank", 2]


def evaluations(path):
    return {r["iteration"]: r["validation_loss"] for r in rows(path) if "validation_loss" in r}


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
    script = 'megalith() { "$0" "$@"; }; vllm() { test -f "$2/config.json"; }; set -e\n'
    assert len(commands) == 2
    shell = type(megalith)(megalith.folder)
    shell.program = "bash"
    shell("-c", script + "\n".join(commands), megalith.program)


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
