"""--load-in-4bit: layouts, resumes and plans. tests/peers/test_qlora.py has the peers."""

import json

import pytest
from support.runs import LLAMA, contents, edit_json, latest, losses, resume, rows, tiny

DATA = ["--data-path", "text.txt", "--seq-length", 32]
QLORA = ["train", "--load", "base", "--load-in-4bit", "--lora-rank", 4, *DATA, "--lr", 0.01]
QLORA += ["--train-iters", 4, "--global-batch-size", 4, "--data-kind", "documents"]


@pytest.fixture(autouse=True)
def base(megalith, text):
    # On two tensor ranks, the MLP's rows end inside a block, and attention's are no multiple of 32.
    shape = {"hidden_size": 96, "ffn_hidden_size": 192, "num_attention_heads": 4, "train_iters": 1}
    megalith(*tiny(save="base", init_method_std=0.1, **shape), *LLAMA.split())


def loss_of(megalith, name, *flags):
    return megalith.json("eval", "--load", name, *DATA, "--eval-iters", 1, *flags)["loss"]


@pytest.mark.parametrize(
    "layout",
    [
        "--nproc-per-node 2 --zero-stage 3 --offload-param",
        "--nproc-per-node 2 --tensor-model-parallel-size 2 --sequence-parallel",
        "--nproc-per-node 4 --pipeline-model-parallel-size 2 --zero-stage 1 --micro-batch-size 1",
    ],
)
def test_layouts_match_one_process_and_their_plan(megalith, layout):
    megalith(*QLORA, "--no-save", "--metrics-file", "alone")
    words = [*QLORA, *layout.split(), "--save", "run"]
    plan = megalith.json("plan", *words[1:], "--device", "cpu")
    result = megalith.json(*words, "--metrics-file", "spread")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]
    assert losses(megalith.folder / "spread") == pytest.approx(
        losses(megalith.folder / "alone"), abs=1e-5
    )


@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_a_resume_reaches_the_same_bits_without_the_flag(megalith, precision):
    megalith(*QLORA, precision, "--save", "whole")
    megalith(*QLORA, precision, "--save", "run", "--exit-interval", 2)
    megalith(*resume())
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))


def test_grpo_samples_from_the_four_bits_on_two_ranks_as_on_one(megalith):
    (megalith.folder / "prompts.jsonl").write_text('{"prompt": "The mill"}')
    words = """train --load base --load-in-4bit --lora-rank 4 --train-data-path prompts.jsonl
        --objective grpo --reward pattern:^[a-z] --train-iters 3 --lr 0.01 --no-save
        --global-batch-size 24 --log-completions"""
    # One rank dequantises for its 24 sequences, and two read the 4 bits for their 12.
    megalith(*words.split(), "alone")
    megalith(*words.split(), "spread", "--nproc-per-node", 2, "--zero-stage", 3)
    alone = rows(megalith.folder / "alone")
    assert alone == rows(megalith.folder / "spread") and any(row["advantage"] for row in alone)


def test_an_adapter_runs_and_merges_on_the_base_that_it_was_trained_on(megalith):
    megalith(*QLORA, "--save", "run")
    megalith("convert", "--load", "run", "--merge-lora", "--save", "merged")
    trained = loss_of(megalith, "run")
    assert loss_of(megalith, "merged") == pytest.approx(trained, abs=1e-5)
    words = ["--prompt", "The", "--temperature", 0, "--max-new-tokens", 12]
    adapted, merged = (
        megalith.json("generate", "--load", name, *words) for name in ("run", "merged")
    )
    assert adapted["tokens"] == merged["tokens"]

    path = latest(megalith.folder / "run") / "adapter_config.json"
    edit_json(path, lambda config: config.pop("load_in_4bit"))
    assert abs(loss_of(megalith, "run") - trained) > 1e-3
    assert loss_of(megalith, "run", "--load-in-4bit") == trained
    assert "would change the base" in megalith.error(*resume(), "--load-in-4bit")


def test_what_four_bits_cannot_do_is_refused(megalith):
    assert "add --lora-rank" in megalith.error(
        "train", "--load", "base", "--load-in-4bit", "--finetune", *DATA
    )
    assert "FP8 does not go with" in megalith.error(*QLORA, "--fp8-format", "hybrid")
    assert "writes no 4-bit" in megalith.error(
        "convert", "--load", "base", "--load-in-4bit", "--save", "copy"
    )


@pytest.mark.parametrize(
    ("layers", "width", "mlp", "heads", "memory"),
    [(32, 4096, 14336, 32, "12GiB"), (80, 8192, 28672, 64, "80GB")],
    ids=["8B", "70B"],
)
def test_llama_3_fits_on_one_card(megalith, layers, width, mlp, heads, memory):
    config = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    (megalith.folder / "llama.json").write_text(json.dumps(config | {"num_attention_heads": heads}))
    words = ["--model-config", "llama.json", "--lora-rank", 16, "--seq-length", 2048]
    plan = megalith.json("plan", *words, "--load-in-4bit", "--device-memory", memory)
    assert plan["fits"] and "offload" not in plan["layouts"][0]["flags"]
