"""The jobs in examples/, shrunk, each in the trouble that stops it under other trainers.

tests/peers/test_recipes.py has the two that fine-tune, run to their ends.
"""

import json
import os
import signal

import pytest
from support.jobs import wait_until
from support.nodes import Tree, can_mount, with_tmpfs
from support.recipes import EXAMPLES, recipe
from support.runs import LLAMA, latest, steps, tiny
from support.traces import needs_sandbox

SHRUNK = "--num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --lr 0.01"
SHRUNK += " --eval-iters 1 --nproc-per-node 2 --metrics-file m"


@pytest.fixture
def llama(megalith, text):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 32}
    megalith(*tiny(**shape, train_iters=1, save="run"), *LLAMA.split())
    megalith("convert", "--load", "run", "--save", "llama")
    return "llama"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("gpt-megatron-deepspeed", 354_823_168), ("neox-container", 162_250_752)],
)
def test_pretraining_plans_without_data(megalith, name, parameters):
    assert recipe(megalith, name).json("plan")["parameters"] == parameters


def test_megatron_deepspeed_builds_nothing_so_no_stale_lock_holds_it(megalith, llama):
    home = Tree(megalith.folder / "home").put(".cache/torch_extensions/py311_cu121/fused_adam/lock")
    before = sorted(home.root.rglob("*"))
    variables = {"DATA": "text.txt", "TOKENIZER": llama, "HOME": home}
    run = recipe(megalith, "gpt-megatron-deepspeed", **variables)
    log = run("train", *SHRUNK.split(), "--train-iters", 10).stderr
    assert "data 2, ZeRO 1" in log and "parameters in fp16" in log
    rows = steps(megalith.folder / "m")
    assert rows[0]["loss_scale"] == 4096 and rows[-1]["loss"] < rows[0]["loss"] - 1
    assert sorted(home.root.rglob("*")) == before


def test_neox_in_a_container_has_its_limit_and_a_dead_rank_named(megalith, llama, start):
    container = Tree(megalith.folder / "container").gpus().shm("65536k")
    run = recipe(megalith, "neox-container", DATA="text.txt", TOKENIZER=llama)
    report = run.json("doctor", *SHRUNK.split(), "--sysroot", container, status=3)
    assert "64.0 MiB" in {f["cause"]: f["evidence"] for f in report["findings"]}["shm-too-small"]

    megalith.program = run.program
    inside = with_tmpfs("/dev/shm", "size=4k") if can_mount() else []
    job = start(["train", *SHRUNK.split(), "--save-interval", 5], run.variables, inside)
    wait_until((megalith.folder / "neox/latest_checkpointed_iteration.txt").exists)
    os.kill(job.ranks()[1], signal.SIGBUS)  # What a full /dev/shm does to a process.
    assert all(part in job.error() for part in ("rank 1", "SIGBUS"))
    config = json.loads((latest(megalith.folder / "neox") / "config.json").read_text())
    assert config["model_type"] == "gpt_neox"


def test_two_nodes_with_too_few_efa_devices_do_not_start(megalith, llama):
    (megalith.folder / "train.jsonl").write_text('{"question": "Who?", "answer": "I."}\n' * 40)
    node = Tree(megalith.folder / "node").gpus(8).efa(granted=30)
    run = recipe(megalith, "llama2-7b-gsm8k", MODEL=llama)
    found = run.json("doctor", "--seq-length", 32, "--sysroot", node, status=3)["findings"][0]
    assert (found["cause"], found["stops"]) == ("transport-fallback", True)
    assert "30 of 32" in found["evidence"]


def test_mlperf_overlaps_without_slurm_and_records_its_versions(megalith, text):
    shape = {"hidden_size": 64, "num_attention_heads": 4, "ffn_hidden_size": 64}
    megalith(*tiny(**shape, train_iters=1, save="llama"), *LLAMA.split())
    row = json.dumps({"input_ids": list(range(32)), "labels": list(range(32))}) + "\n"
    for name in ("train.jsonl", "validation.jsonl"):
        (megalith.folder / name).write_text(row * 8)
    before = sorted(EXAMPLES.rglob("*"))
    shrunk = "--seq-length 64 --train-iters 1 --nproc-per-node 4"
    log = recipe(megalith, "llama2-70b-lora", MODEL="llama")("train", *shrunk.split())
    assert "overlap" in log.stderr and "FP8 (hybrid" in log.stderr
    manifest = json.loads((latest(megalith.folder / "adapter") / "megalith.json").read_text())
    assert manifest["megalith"] and manifest["libraries"]["gloo"]
    assert sorted(EXAMPLES.rglob("*")) == before


@needs_sandbox
def test_an_untrusted_checkpoint_generates_or_the_report_says_why_not(megalith, llama):
    megalith("convert", "--load", llama, "--save", "theirs", "--to", "megatron")
    model = megalith.folder / "theirs/release/mp_rank_00/model_optim_rng.pt"
    run = recipe(megalith, "untrusted-dmc", MODEL=model, SIZE="23k")
    report = run.json("--dmc", "--tokenizer", llama)["run"]
    assert len(report["extra"]["tokens"]) == 8 and report["extra"]["dmc"]

    model.write_bytes(model.read_bytes()[:-200])
    assert "model_optim_rng.pt" in run.json(status=1)["run"]["errors"]["load"]
