"""Mixtures of experts that are made from Megatron's flags."""

import json
import math
import os
import random

import pytest
from support.runs import LLAMA, contents, kill_at_step, latest, resume, steps, tiny

pytestmark = pytest.mark.usefixtures("text")

EXPERTS = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 12"
LOSSES = "--moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01"
SHARED = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"
BIAS = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
CONTEXT, SPREAD = "--context-parallel-size 2", "--expert-model-parallel-size 2"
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
    fields = ("loss", "grad_norm", "load_balancing_loss", "expert_imbalance")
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


def sample_layouts(count):
    """Each axis and each switch is drawn by lot. At least one of the two newer axes is in use."""
    lot, layouts = random.Random(1), []
    while len(layouts) < count:
        tensor, stages, context, data = (
            lot.choice(sizes) for sizes in ([1, 2], [1, 2], [1, 2, 4], [1, 2, 4])
        )
        expert = lot.choice([size for size in (1, 2, 4, 8) if context * data % size == 0])
        if tensor * stages * context * data > 8 or context * expert == 1:
            continue
        zero = lot.randrange(4)
        switches = ["--sequence-parallel", "--tp-comm-overlap", "--recompute-granularity full"]
        switches += ["--offload-optimizer", *["--offload-param"] * (zero == 3)]
        layouts.append(
            f"--nproc-per-node {tensor * stages * context * data} --zero-stage {zero} "
            f"--tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {stages} "
            f"--context-parallel-size {context} --expert-model-parallel-size {expert} "
            f"--micro-batch-size {lot.choice([1, 2, 3])} "
            + " ".join(switch for switch in switches if lot.random() < 0.4)
        )
    return layouts


def test_a_sample_of_layouts_over_all_the_axes(megalith):
    model = f"""{EXPERTS} {SHARED} {LOSSES} {BIAS} --num-experts 8 --num-attention-heads 8
        --kv-channels 4 --num-query-groups 2 --moe-router-num-groups 4 --moe-router-group-topk 2
        --moe-router-topk-scaling-factor 2.5 --moe-router-bias-update-rate 0.02 --num-layers 3
        --moe-layer-freq [0]+[1]*2 --init-method-std 0.2 --global-batch-size 24"""
    alone = numbers(megalith, model)
    for layout in sample_layouts(200 if os.environ.get("MEGALITH_FULL") else 16):
        assert numbers(megalith, f"{model} {layout}") == pytest.approx(alone, rel=1e-4), layout


def test_adapters_on_experts_keep_one_curve_and_resume(megalith):
    megalith(*tiny(train_iters=1, save="base"), *EXPERTS.split(), "--init-method-std", 0.2)
    lora = f"--load base --data-kind documents --lora-rank 3 {LOSSES}"
    both = f"{lora} --lora-target-parameters gate_up_proj down_proj"
    alone = numbers(megalith, both)
    assert alone[0] == numbers(megalith, lora)[0] and alone[1] > numbers(megalith, lora)[1]
    for layout in (f"{TENSOR} {SPREAD} --sequence-parallel", f"{CONTEXT} {SPREAD} --zero-stage 3"):
        assert numbers(megalith, f"{both} --nproc-per-node 4 {layout}") == pytest.approx(
            alone, rel=1e-4
        )
    megalith(*tiny(save="whole"), *both.split())
    megalith(*tiny(save="run", exit_interval=3), *both.split())
    megalith(*resume())
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))
    assert "no dropout" in megalith.error(*tiny(), *both.split(), "--lora-dropout", 0.1)
    assert "choose among" in megalith.error(*tiny(), *both.split(), "router.weight")


def test_a_steps_balance_loss_counts_the_tokens_of_all_ranks(megalith):
    def curve(kind, flags):
        return numbers(
            megalith, f"{EXPERTS} {LOSSES} --moe-router-load-balancing-type {kind} {flags}"
        )

    whole = curve("aux_loss", "--micro-batch-size 4")
    assert curve("global_aux_loss", f"--nproc-per-node 4 {SPREAD}") == pytest.approx(
        whole, rel=1e-4
    )
    assert curve("aux_loss", "--nproc-per-node 4") != pytest.approx(whole, rel=1e-3)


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
    for layout in (
        f"{TENSOR} --sequence-parallel {SPREAD}",
        f"{CONTEXT} --expert-model-parallel-size 4",
    ):
        assert numbers(megalith, f"{flags} --nproc-per-node 4 {layout}") == pytest.approx(
            alone, rel=1e-4
        )


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --initial-loss-scale 1024"])
def test_a_run_resumes_to_the_same_bits(megalith, precision):
    flags = f"{EXPERTS} {SHARED} {LOSSES} {precision}".split()
    megalith(*tiny(save="whole"), *flags)
    megalith(*tiny(save="run", exit_interval=3), *flags)
    megalith(*resume())
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))
    megalith(*resume(), *flags, "--train-iters", 10, "--nproc-per-node", 2, *TENSOR.split())


def test_a_killed_job_resumes_to_the_same_bits_and_goes_on_under_other_layouts(megalith):
    flags = [*f"{EXPERTS} {LOSSES} {BIAS}".split(), "--save-interval", 1, "--keep-last", 1]
    layout = f"--nproc-per-node 4 {CONTEXT} {SPREAD} --zero-stage 3".split()
    length = RUN | {"train_iters": 40, "log_interval": 1}
    megalith(*tiny(**length, save="whole", metrics_file="m"), *flags, *layout)
    words = [*tiny(**length, save="run", load="run"), *flags, *layout]
    for step in (4, 21):
        kill_at_step(megalith, words, step)
    megalith(*words)
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))

    megalith(*tiny(**length, save="moved", exit_interval=2), *flags, *layout)
    for stop, other in (
        (4, f"--nproc-per-node 4 {TENSOR} {SPREAD}"),
        (6, "--nproc-per-node 1"),
        (8, f"--nproc-per-node 4 {PIPELINE} {CONTEXT} {SPREAD} --zero-stage 1"),
    ):
        megalith(*resume("moved"), *other.split(), "--exit-interval", stop, "--metrics-file", "n")
    whole, moved = ([row["loss"] for row in steps(megalith.folder / name)] for name in "mn")
    assert moved == pytest.approx(whole[2:8], rel=1e-4)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_fp8_stays_near_bf16_under_expert_and_context_ranks(megalith, recipe):
    model = f"""{EXPERTS} {LOSSES} --bf16 --hidden-size 128 --moe-ffn-hidden-size 128
        --num-attention-heads 2 --num-query-groups 2 --seq-length 256 --num-layers 1"""
    fp8 = f"{model} --fp8-format hybrid --fp8-recipe {recipe}"
    plain, alone = numbers(megalith, model), numbers(megalith, fp8)
    spread = numbers(megalith, f"{fp8} --nproc-per-node 2 {CONTEXT} {SPREAD}")
    assert alone != plain and alone[::4] == pytest.approx(plain[::4], rel=1e-2)
    assert spread[::4] == pytest.approx(alone[::4], rel=1e-2)
    assert math.isclose(spread[1], plain[1], rel_tol=2e-2)
    operations = megalith.json("plan", *tiny()[1:], *fp8.split())["operations"]
    assert [each["calls"] for each in operations if each["name"] == "GroupedMatMul FP8"] > [0]


def test_expert_bias_spreads_the_tokens_and_is_saved(megalith):
    def imbalance(rate):
        words = tiny(
            train_iters=60, micro_batch_size=16, lr=1e-2, metrics_file="m", save=f"run{rate}"
        )
        megalith(*words, *f"{EXPERTS} {BIAS} --bf16".split(), "--moe-router-bias-update-rate", rate)
        return sum(row["expert_imbalance"] for row in steps(megalith.folder / "m")[-10:])

    assert imbalance(0.01) < 0.9 * imbalance(0)
    types = {each["name"]: each["type"] for each in megalith.json("inspect", "run0.01")["tensors"]}
    assert types["blocks.0.experts.choice_bias"] == "F32"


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
        ("--moe-input-jitter-eps 0.1 --topk 1", "--moe-input-jitter-eps, --topk"),
        ("--moe-router-enable-expert-bias", "add --moe-router-score-function sigmoid"),
        (f"{BIAS} --moe-router-num-groups 3 --moe-router-group-topk 1", "of 3 equal groups"),
        ("--nproc-per-node 3 --expert-model-parallel-size 3", "must divide the 4 experts"),
        (SPREAD, "start 2 ranks"),
        ("--nproc-per-node 3 --context-parallel-size 3", "must divide the attention heads"),
        (f"--nproc-per-node 2 {CONTEXT} --seq-length 7", "use --seq-length 6"),
        ("--moe-router-load-balancing-type sinkhorn", "sinkhorn is not implemented"),
        ("--moe-router-topk 5", "chooses is 5; it must be from 1 to 4"),
        ("--moe-router-topk 1", "add --moe-router-pre-softmax"),
        ("--moe-layer-freq [0,1]*2", "lists 4 layers, and the model has 2"),
        ("--moe-layer-freq [0,2]", "is no number or list of layers"),
        ("--add-mlp-bias", "experts have no biases"),
        ("--bf16 --fp8-format hybrid --seq-length 16", "an expert's width is 12"),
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
    plan = megalith.json("plan", "--load", "run")
    assert plan["parameters"] - plan["active_parameters"] == 2 * 2 * 3 * 16 * 12


def test_deepseeks_flags_make_its_model_and_agree_with_it(megalith):
    flags = f"""{EXPERTS} {BIAS} --num-layers 3 --moe-layer-freq [0]+[1]*2 --norm-epsilon 1e-6
        --moe-shared-expert-intermediate-size 12 --multi-latent-attention --qk-layernorm
        --kv-channels 6 --q-lora-rank 10 --kv-lora-rank 8 --qk-head-dim 6 --qk-pos-emb-head-dim 4
        --v-head-dim 6 --rope-type yarn --rotary-scaling-factor 40 --mscale 1 --mscale-all-dim 1"""
    megalith(*tiny(save="run", exit_interval=2), *flags.split())
    config = json.loads((latest(megalith.folder / "run") / "config.json").read_text())
    expected = {"model_type": "deepseek_v3", "q_lora_rank": 10, "kv_lora_rank": 8, "v_head_dim": 6}
    expected |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "first_k_dense_replace": 1}
    assert config.items() >= expected.items()
    assert (
        config["rope_scaling"].items() >= {"factor": 40, "mscale": 1, "mscale_all_dim": 1}.items()
    )
    megalith(*resume(), *flags.split())
    for flag in ("--q-lora-rank", "--qk-pos-emb-head-dim", "--rotary-scaling-factor", "--mscale"):
        assert "contradicts" in megalith.error(*resume(), flag, 2)
    assert "only in models like" in megalith.error(*tiny(), *flags.split(), "--moe-layer-freq", 2)
    assert "(without latent attention)" in megalith(*tiny(kv_lora_rank=8)).stderr

    log = megalith(
        *tiny(load="run", num_layers=3, lora_rank=2, data_kind="documents", save="tuned")
    ).stderr
    targets = json.loads((latest(megalith.folder / "tuned") / "adapter_config.json").read_text())[
        "target_modules"
    ]
    assert {"model.layers.0.mlp.up_proj", "model.layers.1.mlp.shared_experts.up_proj"} < set(
        targets
    )
    assert "only with --lora-target-parameters" in log


def test_plans_command_replaces_the_flags_for_expert_ranks(megalith):
    layout = f"{TENSOR} {SPREAD} --expert-tensor-parallel-size 1 --world-size 4 --gpu H100"
    plan = megalith.json("plan", *tiny()[1:], *f"{EXPERTS} {layout}".split())
    for each in plan["layouts"]:
        again = megalith.json("plan", *tiny()[1:], *f"{EXPERTS} {layout} {each['flags']}".split())
        assert again["expert_parallel"] == each["expert_parallel"]
