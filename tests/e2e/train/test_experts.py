"""Mixtures of experts that are made from Megatron's flags."""

import json

import pytest
from support.runs import LLAMA, contents, latest, resume, steps, tiny

pytestmark = pytest.mark.usefixtures("text")

EXPERTS = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 12"
LOSSES = "--moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01"
SHARED = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
RUN = {
    "train_iters": 3,
    "global_batch_size": 4,
    "micro_batch_size": 1,
    "lr": 5e-3,
    "adam_eps": 1e-4,
}


def numbers(megalith, flags):
    megalith(*tiny(**RUN, metrics_file="m", eod_mask_loss=True), *flags.split())
    fields = ("loss", "grad_norm", "load_balancing_loss", "expert_imbalance", "expert_imbalance/0")
    return [row[field] for row in steps(megalith.folder / "m") for field in fields]


@pytest.mark.parametrize(
    "model",
    [
        f"{EXPERTS} {SHARED} --moe-router-score-function sigmoid --init-method-std 0.2",
        "--disable-bias-linear --num-experts 3 --moe-layer-freq 2 --moe-router-topk 1 "
        "--moe-router-pre-softmax --init-method-std 0.2",
    ],
)
def test_layouts_keep_one_curve_with_dropout_and_the_routers_losses(megalith, model):
    alone = numbers(megalith, f"{model} {LOSSES}")
    assert alone[1] != pytest.approx(numbers(megalith, model)[1], rel=1e-3)
    for layout in (
        "--micro-batch-size 2",
        f"--nproc-per-node 4 {TENSOR} --zero-stage 2 --recompute-granularity full",
        f"--nproc-per-node 4 {TENSOR} {PIPELINE} --sequence-parallel --tp-comm-overlap",
        "--nproc-per-node 2 --zero-stage 3 --offload-optimizer --offload-param",
    ):
        assert numbers(megalith, f"{model} {LOSSES} {layout}") == pytest.approx(alone, rel=1e-4)


def test_every_token_may_choose_the_same_experts(megalith):
    megalith(*tiny(train_iters=1, save="base"), *EXPERTS.split())
    megalith("convert", "--load", "base", "--save", "tied")
    path = megalith.folder / "tied/model.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name.endswith("moe.gate.weight"):
            first, end = entry["data_offsets"]
            data[start + first : start + end] = bytes(end - first)
    path.write_bytes(data)
    flags = f"--load tied --data-kind documents --train-iters 1 {LOSSES}"
    alone = numbers(megalith, flags)
    assert alone[2:4] == pytest.approx([1, 2])  # Two experts of four have all the tokens.
    spread = numbers(megalith, f"{flags} --nproc-per-node 4 {TENSOR} --sequence-parallel")
    assert spread == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --initial-loss-scale 1024"])
def test_a_run_resumes_to_the_same_bits(megalith, precision):
    flags = f"{EXPERTS} {SHARED} {LOSSES} {precision}".split()
    megalith(*tiny(save="whole"), *flags)
    megalith(*tiny(save="run", exit_interval=3), *flags)
    megalith(*resume())
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))
    megalith(*resume(), *flags, "--train-iters", 10, "--nproc-per-node", 2, *TENSOR.split())


def test_the_balance_loss_spreads_the_tokens(megalith):
    def last_step(*flags):
        words = tiny(train_iters=60, micro_batch_size=16, lr=1e-2, metrics_file="m")
        log = megalith(*words, *EXPERTS.split(), *flags).stderr
        assert ("nothing balances the experts" in log) == (not flags) and "no effect" not in log
        return steps(megalith.folder / "m")[-1]

    free, balanced = last_step(), last_step("--moe-aux-loss-coeff", 0.1)
    for field in ("load_balancing_loss", "expert_imbalance"):
        assert balanced[field] < 0.9 * free[field]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-expert-capacity-factor 1", "cannot follow --moe-expert-capacity-factor"),
        ("--moe-router-enable-expert-bias --topk 1", "--moe-router-enable-expert-bias, --topk"),
        ("--moe-router-load-balancing-type sinkhorn", "sinkhorn is not implemented"),
        ("--moe-router-topk 5", "chooses is 5; it must be from 1 to 4"),
        ("--moe-router-topk 1", "add --moe-router-pre-softmax"),
        ("--moe-layer-freq [0,1]", "as a list is not implemented"),
        ("--add-mlp-bias", "experts have no biases"),
        ("--bf16 --fp8-format hybrid --ffn-hidden-size 64", "cannot be in FP8"),
    ],
)
def test_other_maths_is_refused_by_name(megalith, flags, message):
    assert message in megalith.error(*tiny(), *EXPERTS.split(), *flags.split())


def test_a_loaded_mixture_refuses_what_it_cannot_do(megalith):
    log = megalith(*tiny(save="run"), *EXPERTS.split(), "--moe-grouped-gemm").stderr
    assert "no effect here: --moe-grouped-gemm" in log
    for flag in ("--num-experts", "--moe-router-topk", "--moe-layer-freq", "--ffn-hidden-size"):
        assert "contradicts" in megalith.error(*resume(), flag, 3)
    assert "4 bits" in megalith.error(
        "generate", "--load", "run", "--load-in-4bit", "--prompt", "A"
    )
    assert "--to hf" in megalith.error(
        "convert", "--load", "run", "--save", "m", "--to", "megatron"
    )
    plan = megalith.json("plan", "--load", "run")
    assert plan["parameters"] - plan["active_parameters"] == 2 * 2 * 3 * 16 * 12
