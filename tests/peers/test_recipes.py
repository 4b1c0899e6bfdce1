"""The recipes in examples/, planned at full size and run shrunk, and MLPerf's own checker."""

import json
import random
import re
import subprocess
import sys

import pytest
from support.recipes import recipe
from support.runs import LLAMA, SENTENCES, TEXT, json_lines, losses, tiny

# Rules about the real benchmark's values, which a small run cannot meet.
REAL_VALUES = ["eval_accuracy : (v['value'] <= 0.925) and v['value'] > 0.0"]


@pytest.fixture
def llama(megalith):
    (megalith.folder / "text.txt").write_text(TEXT)
    shape = {"hidden_size": 64, "num_attention_heads": 8, "ffn_hidden_size": 64, "seq_length": 128}
    megalith(*tiny(**shape, num_query_groups=4, train_iters=1, save="run"), *LLAMA.split())
    megalith("convert", "--load", "run", "--save", "llama")  # As published: no run to resume.
    return "llama"


@pytest.mark.parametrize(
    ("name", "parameters", "ranks"),
    [("llama2-70b-lora", 68_976_648_192 + 44_564_480, 8), ("llama2-7b-gsm8k", 6_738_415_616, 16)],
)
def test_plan_needs_no_model_or_data(megalith, name, parameters, ranks):
    plan = recipe(megalith, name).json("plan")
    assert (plan["parameters"], len(plan["ranks"])) == (parameters, ranks)


def test_mlperf_recipe_runs_and_its_log_complies(megalith, llama):
    ids = [list(TEXT[i * 64 : i * 64 + 64].encode()) for i in range(40)]
    whole = [{"input_ids": row, "labels": row} for row in ids[8:]]
    (megalith.folder / "train.jsonl").write_text(json_lines(whole))
    masked = [{"input_ids": row, "labels": [-100] * 20 + row[20:]} for row in ids[:8]]
    (megalith.folder / "validation.jsonl").write_text(json_lines(masked))
    shrunk = "--seq-length 64 --train-iters 6 --eval-interval 2 --start-eval-at-iter 4"
    shrunk += " --mlperf-submission division=closed org=test"
    result = recipe(megalith, "llama2-70b-lora", MODEL=llama).json("train", *shrunk.split())
    assert (result["iteration"], result["reached_target"]) == (6, False)

    log = (megalith.folder / "mlperf.log").read_text()
    events = [json.loads(line.removeprefix(":::MLLOG ")) for line in log.splitlines()]
    scores = {e["metadata"]["samples_count"]: e["value"] for e in events if "accuracy" in e["key"]}
    assert list(scores) == [32, 48]
    assert scores[48] == result["validation_loss"]
    values = {event["key"]: event["value"] for event in events}
    assert (values["train_samples"], values["gradient_accumulation_steps"]) == (32, 4)

    checker = "-m mlperf_logging.compliance_checker --usage training --ruleset 4.0.0 mlperf.log"
    report = subprocess.run(
        [sys.executable, *checker.split()], cwd=megalith.folder, capture_output=True, text=True
    )
    assert "closed_llama2_70b_lora.yaml" in report.stderr
    # One warning holds all the findings, with lines of dashes between them.
    (findings,) = re.findall("WARNING - +(.*)\nERROR - FAILED", report.stderr, re.DOTALL)
    assert re.split("\n-+\n", findings) == [f"Failed checks for {rule}" for rule in REAL_VALUES]


def test_gsm8k_recipe_runs_on_sixteen_ranks(megalith, llama):
    draw = random.Random(0)
    pairs = [{"question": draw.choice(SENTENCES), "answer": "#### 42"} for _ in range(100)]
    (megalith.folder / "train.jsonl").write_text(json_lines(pairs))
    shrunk = "--nnodes 1 --nproc-per-node 16 --seq-length 128 --epochs 6 --lr 0.01 --metrics-file m"
    result = recipe(megalith, "llama2-7b-gsm8k", MODEL=llama).json("train", *shrunk.split())
    first, *_, last = losses(megalith.folder / "m")
    assert len(result["peak_bytes"]) == 16
    assert last < first / 2
    assert (megalith.folder / result["best_checkpoint"] / "config.json").exists()
