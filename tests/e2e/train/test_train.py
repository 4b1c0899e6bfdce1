"""`train`, `eval` and `generate`, as their users run them."""

import math
import os
import re
import subprocess

import pytest
from support.runs import contents, edit_json, latest, losses, resume, rows, saved, steps, tiny

GREEDY = ("--temperature", 0)
NUMBER = r"\d\.\d{6}E[-+]\d\d"
MEGATRON_LINE = re.compile(
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] iteration +(\d+)/ +8 \| consumed samples: +(\d+) \|"
    rf" elapsed time per iteration \(ms\): [\d.]+ \| learning rate: {NUMBER} \|"
    rf" global batch size: +2 \| lm loss: ({NUMBER}) \| loss scale: 1\.0 \| grad norm: [\d.]+ \|"
    r" number of skipped iterations: +0 \| number of nan iterations: +0 \|"
    r" tokens per second: \d+ \| TFLOP/s: [\d.]+ \| time left: \w+ \|\n"
)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_model_learns_its_text(megalith, text, precision):
    recipe = {"hidden_dropout": 0, "attention_dropout": 0, "lr": 0.005, precision: True}
    shape = {"hidden_size": 32, "position_embedding_type": "rope", "micro_batch_size": 8}
    megalith(*tiny(save="run", train_iters=700, **shape, **recipe))
    model = ("--load", "run", f"--{precision}")
    assert megalith.json("eval", *model, "--data-path", text)["loss"] < 0.3
    done = megalith("generate", *model, *GREEDY, "--prompt", "A heron", "--max-new-tokens", 24)
    assert done.stdout == "A heron waits under the bridge.\n"


def test_the_log_has_megatrons_line(megalith, text, tmp_path):
    done = megalith(*tiny(log_interval=4, metrics_file="m.jsonl"))
    lines = MEGATRON_LINE.findall(done.stderr)
    assert [line[:2] for line in lines] == [("4", "8"), ("8", "16")]
    assert float(lines[1][2]) == pytest.approx(sum(losses(tmp_path / "m.jsonl")[4:]) / 4)
    assert re.search(f" validation loss at iteration 8 \\| lm loss value: {NUMBER} ", done.stderr)
    assert "\x1b" not in done.stderr and "\r" not in done.stderr
    assert done.stdout.startswith("iteration 8, loss ") and done.stdout.count("\n") == 1


def test_the_logged_flops_are_six_for_each_weight_and_token(megalith, text):
    log = megalith(*tiny(hidden_size=256, num_attention_heads=4, train_iters=1)).stderr
    tokens, teraflops = re.search(r"tokens per second: (\d+) \| TFLOP/s: (\S+)", log).groups()
    weights, attention = 2 * 12 * 256**2 + 257 * 256, 2 * 32 * 256
    expected = 6 * (weights + attention) * int(tokens) / 1e12
    assert float(teraflops) == pytest.approx(expected, rel=0.02, abs=0.0006)


def test_the_fields_for_scripts(megalith, text, tmp_path):
    result = megalith.json(*tiny(save="run", metrics_file="logs/m.jsonl", eval_interval=4, lr=0.08))
    metrics = tmp_path / "logs/m.jsonl"
    assert [row["iteration"] for row in rows(metrics)] == [1, 2, 3, 4, 4, 5, 6, 7, 8, 8]
    for row in steps(metrics):
        assert row["learning_rate"] == pytest.approx(0.01 * (9 - row["iteration"]))
        assert row["tokens_per_second"] * row["seconds"] == pytest.approx(64)
        assert row["loss"] > 0 and row["grad_norm"] > 0
    assert rows(metrics)[-1] == {"iteration": 8, "validation_loss": result["validation_loss"]}
    assert result["checkpoint"] == "run/iter_0000008"

    measured = megalith.json("eval", "--load", "run", "--data-path", text)
    assert measured["tokens"] == text.stat().st_size
    assert measured["perplexity"] == pytest.approx(math.exp(measured["loss"]))

    made = megalith.json(
        "generate", "--load", "run", *GREEDY, "--prompt", "The", "--max-new-tokens", 5
    )
    assert made["text"].encode() == bytes(made["tokens"]) and len(made["tokens"]) == 5
    assert made["tokens_per_second"] > 0 and made["cache_compression"] == 1


def test_the_batch_ramps_up(megalith, text, tmp_path):
    ramp = {"rampup_batch_size": [2, 2, 16], "global_batch_size": 6, "train_samples": 34}
    megalith(*tiny(train_iters=None, metrics_file="m.jsonl", **ramp))
    consumed = [row["consumed_samples"] for row in steps(tmp_path / "m.jsonl")]
    assert consumed == [2, 4, 6, 8, 12, 16, 22, 28, 34]


@pytest.mark.parametrize(
    "layout", [{"micro_batch_size": 1}, {"recompute_granularity": "full"}, {"threads": 2}], ids=str
)
def test_the_layout_leaves_the_loss_alone(megalith, text, layout):
    plain = megalith.json(*tiny(global_batch_size=4, lr=0.01))
    other = megalith.json(*tiny(global_batch_size=4, lr=0.01, **layout))
    for field in ("iteration", "loss", "validation_loss"):
        assert other[field] == pytest.approx(plain[field], 1e-5)


def test_exit_interval_saves_and_stops_at_each_multiple(megalith, checkpoint):
    assert megalith.json(*resume(), "--exit-interval", 3)["iteration"] == 6
    assert megalith.json(*resume(), "--exit-interval", 3)["iteration"] == 8
    assert saved(checkpoint.parent) == [4, 6, 8]


def test_fp16_skips_steps_until_the_scale_fits(megalith, text, tmp_path):
    megalith(*tiny(fp16=True, train_iters=30, metrics_file="m.jsonl"))
    first, *_, last = table = steps(tmp_path / "m.jsonl")
    assert [row["loss_scale"] for row in table[:4]] == [2**32, 2**32, 2**31, 2**30]
    assert first["skipped"] and first["grad_norm"] is None and not last["skipped"]


def test_finetune_takes_the_weights_and_starts_from_zero(megalith, checkpoint, tmp_path):
    flags = ("--data-path", "text.txt", "--train-iters", 1, "--lr", 0)
    megalith("train", "--load", "run", "--finetune", "--save", "tuned", *flags)
    assert saved(tmp_path / "tuned") == [1]
    weights = next(checkpoint.glob("model*.safetensors"))
    assert contents(latest(tmp_path / "tuned"))[weights.name] == weights.read_bytes()


def test_settings_without_effect_are_listed(megalith, text):
    log = megalith(*tiny(use_flash_attn=True, hysteresis=3, keep_last=1, threads=64)).stderr
    (line,) = [line for line in log.splitlines() if line.startswith("no effect here")]
    assert all(flag in line for flag in ["--use-flash-attn", "--hysteresis", "--keep-last"])
    assert ("asks for 64 threads" in log) == (len(os.sched_getaffinity(0)) < 64)


def test_a_tokenizers_truncation_and_padding_are_listed(megalith, checkpoint):
    command = ("eval", "--load", "run", "--data-path", "text.txt")
    before = megalith(*command).stdout
    left_behind = {"truncation": {"max_length": 8}, "padding": {"strategy": {"Fixed": 8}}}
    edit_json(checkpoint / "tokenizer.json", lambda file: file.update(left_behind))
    done = megalith(*command)
    assert done.stdout == before
    assert re.search("no effect here, in .*tokenizer.json: truncation, padding", done.stderr)


@pytest.mark.parametrize("name", ["my books", "it's $HOME", "[a,b]", "größe=1"])
def test_odd_paths(megalith, text, tmp_path, name):
    text.rename(tmp_path / name)
    folder = f"{name} run"
    log = megalith(*tiny(data_path=name, save=folder, exit_interval=4)).stderr
    advice = log.split("to go on: megalith")[1]
    subprocess.run(["sh", "-c", f'"$0" {advice}', megalith.program], cwd=tmp_path, check=True)
    assert saved(tmp_path / folder) == [4, 8]
    assert megalith.json("eval", "--load", folder, "--data-path", name)["tokens"] > 0
