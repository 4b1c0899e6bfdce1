"""FP8 training under every layout and across resumes. tests/peers/test_fp8.py checks its maths."""

import json
import random

import pytest
from support.runs import LLAMA, contents, json_lines, latest, losses, steps, tiny

RECIPES = ["tensorwise", "delayed", "blockwise"]
TENSOR = "--nproc-per-node 2 --tensor-model-parallel-size 2"


def fp8(recipe, **changes):
    """Each of two tensor ranks has one block of 128 in the blockwise recipe."""
    size = 256 if recipe == "blockwise" else 64
    shape = {"hidden_size": size, "ffn_hidden_size": size, "num_attention_heads": 4}
    run = {"seq_length": size // 2, "micro_batch_size": 1, "global_batch_size": 4, "train_iters": 3}
    run |= {"fp8_format": "hybrid", "fp8_recipe": recipe, "init_method_std": 0.1, "lr": 0.001}
    run["bf16"] = None if "fp32" in changes else True
    return tiny(**{**shape, **run, **changes})


def numbers(megalith, *words):
    """Each step's loss and norm. The memory must be as planned."""
    result = megalith.json(*words, "--metrics-file", "m")
    plan = megalith.json("plan", *words[1:], "--device", "cpu")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]
    return [row[field] for row in steps(megalith.folder / "m") for field in ("loss", "grad_norm")]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", ["", LLAMA, "--no-fp8-wgrad"], ids=["gpt2", "llama", "wgrad"])
def test_tensor_layouts_change_only_roundings(megalith, text, recipe, model):
    words = [*fp8(recipe, fp32=True, num_layers=1, train_iters=2), *model.split()]
    alone = numbers(megalith, *words)
    for extra in [
        "--tp-comm-overlap",
        "--sequence-parallel",
        "--sequence-parallel --tp-comm-overlap",
    ]:
        spread = numbers(megalith, *words, *f"{TENSOR} {extra}".split())
        assert spread == pytest.approx(alone, rel=2e-2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recomputation_and_stages_change_no_bit_of_the_loss(megalith, text, recipe):
    words = [*fp8(recipe, clip_grad=0), *LLAMA.split(), "--untie-embeddings-and-output-weights"]
    alone = numbers(megalith, *words)
    assert numbers(megalith, *words, "--recompute-granularity", "full") == alone
    stages = numbers(megalith, *words, "--nproc-per-node", 2, "--pipeline-model-parallel-size", 2)
    assert stages[::2] == alone[::2]


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("delayed", ""),
        ("tensorwise", "--nproc-per-node 4 --zero-stage 1 --tensor-model-parallel-size 2"),
        ("delayed", "--nproc-per-node 4 --zero-stage 2 --pipeline-model-parallel-size 2"),
        ("blockwise", "--nproc-per-node 2 --zero-stage 3"),
        ("blockwise", "--nproc-per-node 2 --zero-stage 3 --offload-optimizer --offload-param"),
    ],
)
def test_weights_held_in_fp8_save_memory_and_change_no_bit(megalith, text, recipe, layout):
    # The norm, and ZeRO's sums over micro-batches, run in the order in which weights are stored.
    words = [*fp8(recipe, train_iters=1), *layout.split()]
    accumulated = numbers(megalith, *words, "--fp8-param-gather")
    assert accumulated == pytest.approx(numbers(megalith, *words), rel=1e-6)
    words = [*fp8(recipe, clip_grad=0, global_batch_size=2), *layout.split()]
    plain = numbers(megalith, *words, "--save", "plain")
    held = numbers(megalith, *words, "--fp8-param-gather", "--save", "held")
    assert held[::2] == plain[::2]
    assert contents(latest(text.parent / "held")) == contents(latest(text.parent / "plain"))
    before, after = (
        megalith.json("plan", *words[1:], *more) for more in ([], ["--fp8-param-gather"])
    )
    kept = "host_bytes" if "--offload-param" in layout else "weights_bytes"
    assert after["ranks"][0][kept] < before["ranks"][0][kept]
    assert after["bytes_sent"] < before["bytes_sent"] or not layout


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_reaches_the_same_bits(megalith, text, recipe):
    words = fp8(recipe, train_iters=6, fp8_amax_history_len=3, eval_interval=2, split="9,1,0")
    layout = f"{TENSOR} --sequence-parallel --fp8-param-gather".split()
    megalith(*words, *layout, "--save", "whole")
    log = megalith(*words, *layout, "--save", "run", "--exit-interval", 3).stderr
    megalith(*log.split("to go on: megalith ")[1].splitlines()[0].split())
    files = contents(latest(text.parent / "run"))
    assert files == contents(latest(text.parent / "whole"))
    assert ("optimizer_amax.safetensors" in files) == (recipe == "delayed")


def test_the_history_suits_another_layout_and_is_checked(megalith, text):
    words = fp8("delayed", train_iters=4, num_layers=3, first_last_layers_bf16=True)
    megalith(*words, "--metrics-file", "whole")
    megalith(*words, "--save", "run", "--exit-interval", 2)
    on = ["train", "--load", "run"]
    megalith(*on, *TENSOR.split(), "--fp8-amax-history-len", 2, "--metrics-file", "m")
    assert losses(text.parent / "m") == pytest.approx(losses(text.parent / "whole")[2:], rel=1e-2)
    assert "starts afresh" in megalith(*on, "--num-layers-at-end-in-bf16", 0).stderr
    assert "FP8 (" not in megalith(*on, "--fp8-format", "none").stderr

    history = latest(text.parent / "run") / "optimizer_amax.safetensors"
    header = json.loads(history.read_bytes()[8:].split(b"}}")[0] + b"}}")
    assert {name.split(".")[1] for name in header if name.startswith("blocks")} == {"1"}
    history.write_bytes(history.read_bytes()[:-1] + b"\1")
    assert "optimizer_amax.safetensors does not match its checksum" in megalith.error(*on)
    assert "optimizer_amax" in str(megalith("inspect", "run", status=2))


@pytest.mark.parametrize("recipe", RECIPES)
def test_adapters_train_on_a_base_that_is_held_in_fp8(megalith, text, recipe):
    megalith(
        *fp8(recipe, fp8_format=None, train_iters=1, num_layers=1, save="base"), *LLAMA.split()
    )
    full = ["train", "--load", "base", "--finetune", "--data-path", text, "--train-iters", 3]
    full += ["--global-batch-size", 4, "--micro-batch-size", 1, "--fp32"]
    full += ["--fp8-format", "hybrid", "--fp8-recipe", recipe, "--lr", 0.001]
    lora = [*full, "--lora-rank", 4, "--lora-dropout", 0.1, "--lora-target-modules"]
    lora += ["qkv_proj", "o_proj"] if recipe == "delayed" else ["all-linear"]
    alone = numbers(megalith, *lora)
    assert alone[0] == pytest.approx(numbers(megalith, *full)[0], rel=1e-6)  # B starts as zero.
    sharded = numbers(megalith, *lora, "--nproc-per-node", 2, "--zero-stage", 3)
    assert sharded[:2] == pytest.approx(alone[:2], rel=1e-6)
    split = numbers(megalith, *lora, *f"{TENSOR} --sequence-parallel --tp-comm-overlap".split())
    assert split == pytest.approx(alone, rel=5e-2)


def test_examples_get_rows_that_suit_fp8(megalith):
    lot = random.Random(0)
    rows = [{"input_ids": lot.choices(range(50), k=21)} for _ in range(40)]
    (megalith.folder / "a.jsonl").write_text(json_lines(rows))
    words = fp8("blockwise", data_path="a.jsonl", seq_length=None, train_iters=1, vocab_size=50)
    words.remove("--bf16")  # On a CPU, FP8 must not lower the precision of everything else.
    log = megalith(*words, "--no-packing").stderr
    assert "x 128 tokens" in log and "in fp32 and FP8" in log and "no effect" not in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-size 72", "multiples of 16, and the hidden size is 72"),
        ("--fp8-recipe blockwise", "is 64; use --fp8-recipe tensorwise"),
        (f"--ffn-hidden-size 48 {TENSOR}", "MLP's width is 24 on each of 2 tensor ranks; lower"),
        ("--seq-length 40", "use --seq-length 32"),
        (f"--seq-length 48 {TENSOR} --sequence-parallel", "multiple of 32 when 2 tensor ranks"),
        ("--fp16", "use --bf16"),
        ("--fp8-e4m3", "exclude each other"),
        ("--first-last-layers-bf16", "leaves none of the 2 for FP8"),
        ("--fp8-recipe mxfp8", "tensorwise"),
    ],
)
def test_what_cannot_run_in_fp8_is_refused_by_name(megalith, text, flags, message):
    assert message in megalith.error(*fp8("delayed", bf16=None), *flags.split())


def test_plan_offers_only_layouts_that_fp8_can_run(megalith):
    words = fp8("delayed", ffn_hidden_size=32, vocab_size=100, data_path=None)[1:]
    plan = megalith.json("plan", *words, "--world-size", 4, "--device-memory", "80GiB")
    assert {layout["tensor_parallel"] for layout in plan["layouts"]} == {1, 2}
