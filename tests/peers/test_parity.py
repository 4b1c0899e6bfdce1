"""Small models, live against PyTorch, transformers and TensorBoard."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.pytorch import PROSE, both_losses, open_model, training_samples
from support.runs import ROOT, beside, steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, SmolLM3Config

ROUNDING = 1e-5  # Some tens of fp32 steps, at a loss of 4 to 8.

SHAPE = "--num-layers 2 --hidden-size 42 --num-attention-heads 3 --ffn-hidden-size 53"
# Large weights and steps, so that every gain and bias has moved far enough to matter.
RECIPE = "--seq-length 37 --global-batch-size 3 --train-iters 6 --lr 0.02 --eval-iters 0"
NEW_RUN = f"{SHAPE} {RECIPE} --init-method-std 0.2 --data-path prose.txt --split 1,0,0".split()
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"
UNTIED = "--untie-embeddings-and-output-weights"


@pytest.fixture(scope="module")
def goldens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("goldens")
    script = ROOT / "scripts/make_goldens.py"
    subprocess.run([sys.executable, script, folder, "--sizes", "large"], check=True)
    return folder


@pytest.fixture(autouse=True)
def prose(megalith):
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")


def open_and_compare(megalith, checkpoint):
    folder = megalith.folder / checkpoint
    model, tokenizer = open_model(folder), AutoTokenizer.from_pretrained(folder)
    ours, theirs = both_losses(megalith, folder, model, tokenizer, length=37)
    assert ours["loss"] == pytest.approx(theirs, abs=ROUNDING)
    return model


def test_unit_parity_holds_at_larger_shapes(megalith, goldens):
    report = megalith.folder / "report.json"
    # The emulated GPU would take many minutes at these sizes.
    chosen = "Goldens/Parity.*-*_emulated_gpu"
    flags = [f"--gtest_filter={chosen}", "--gtest_brief=1", f"--gtest_output=json:{report}"]
    environment = {**os.environ, "MEGALITH_GOLDENS": str(goldens)}
    subprocess.run([beside(megalith, "unit_tests"), *flags], env=environment, check=True)
    (suite,) = json.loads(report.read_text())["testsuites"]
    variants = {test["name"].split("/")[1].rsplit("_", 1)[0] for test in suite["testsuite"]}
    assert variants == {folder.name for folder in goldens.iterdir()}


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        *((variant, None) for variant in ["gpt2", "neox_parallel", "llama_biased", "qwen3"]),
        ("gpt2", "--nproc-per-node 3 --zero-stage 2"),
        ("neox_parallel", "--nproc-per-node 2 --pipeline-model-parallel-size 2"),
        ("qwen3", "--nproc-per-node 3 --zero-stage 1 --offload-optimizer"),
    ],
)
def test_train_matches_a_pytorch_loop(megalith, goldens, variant, layout):
    """The runs that have a layout also have a z-loss and a decoupled rate."""
    megalith("preprocess", "--input", "prose.txt", "--output-prefix", "p", "--tokenizer-type=bytes")
    data = ["--data-path", "p_text_document", "--split", "1,0,0"]
    recipe = (
        "--seq-length 37 --global-batch-size 6 --micro-batch-size 2 --train-iters 10 --seed 5 "
        "--lr 3e-3 --min-lr 1e-3 --lr-warmup-iters 2 --lr-decay-style cosine --clip-grad 1.5 "
        "--weight-decay 0.2 --adam-beta1 0.8 --adam-beta2 0.9 --adam-eps 1e-4 "
        "--metrics-file metrics.jsonl --save out"
    )
    z_loss, ratio = (0.02, 0.25) if layout else (0, 1)
    if layout:
        recipe += f" {layout} --z-loss 0.02 --decoupled-lr 7.5e-4 --decoupled-min-lr 2.5e-4"
    result = megalith.json("train", "--load", goldens / variant, *data, *recipe.split())
    samples = training_samples(megalith, 37, 5, 60, data)

    model = open_model(goldens / variant).train()
    vocabulary = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    groups = [
        {
            "params": [w],
            "weight_decay": 0.2 * (w.ndim == 2),
            "ratio": ratio if w in vocabulary else 1,
        }
        for w in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-4)
    metrics = megalith.folder / "metrics.jsonl"
    for step, (ours, batch) in enumerate(zip(steps(metrics), samples.split(6), strict=True)):
        cosine = (1 + math.cos(math.pi * (step - 2) / 8)) / 2
        rate = 3e-3 * step / 2 if step <= 2 else 1e-3 + 2e-3 * cosine
        for group in optimizer.param_groups:
            group["lr"] = rate * group["ratio"]
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        (loss + z_loss * logits.logsumexp(-1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)
        optimizer.step()
        assert ours["learning_rate"] == pytest.approx(rate)
        assert ours["loss"] == pytest.approx(loss.item(), abs=ROUNDING)
        assert ours["grad_norm"] == pytest.approx(norm.item(), rel=ROUNDING)
    saved = open_model(megalith.folder / result["checkpoint"])
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=ROUNDING)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt2", ""),
        ("gpt2", f"--no-bias-gelu-fusion {UNTIED} --fp16 --loss-scale 128"),
        ("gpt_neox", "--position-embedding-type rope --rotary-base 50"),
        (
            "gpt_neox",
            f"--position-embedding-type rope --rotary-percent 0.3 --parallel-residual {UNTIED}",
        ),
        ("llama", f"{LLAMA} --num-query-groups 1 --use-rope-scaling {UNTIED}"),
        ("llama", f"{LLAMA} --rotary-seq-len-interpolation-factor 2 --rotary-base 50 --bf16"),
        ("mistral", f"{LLAMA} --window-size 8,0"),
        ("qwen2", f"{LLAMA} --add-qkv-bias --window-size 8,0"),
        ("qwen3", f"{LLAMA} --qk-layernorm --kv-channels 10 --norm-epsilon 0.01"),
    ],
)
def test_new_model_opens_in_transformers(megalith, family, flags):
    result = megalith.json("train", *NEW_RUN, *flags.split(), "--save", "out")
    assert open_and_compare(megalith, result["checkpoint"]).config.model_type == family


@pytest.mark.parametrize(("flag", "dtype"), [("--fp32", "float32"), ("--bf16", "bfloat16")])
def test_fine_tuned_model_opens_in_transformers(megalith, goldens, flag, dtype):
    first = megalith.json("train", *NEW_RUN, "--save", "first")
    shutil.copytree(goldens / "qwen2", megalith.folder / "base")
    tokenizer = AutoTokenizer.from_pretrained(megalith.folder / first["checkpoint"])
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(megalith.folder / "base")

    data = ["--data-path", "prose.txt", "--split", "1,0,0"]
    result = megalith.json("train", "--load", "base", *data, *RECIPE.split(), flag, "--save", "out")
    model = open_and_compare(megalith, result["checkpoint"])
    folder = megalith.folder / result["checkpoint"]
    assert not torch.equal(model.lm_head.weight, open_model(goldens / "qwen2").lm_head.weight)
    assert json.loads((folder / "config.json").read_text())["dtype"] == dtype
    assert AutoTokenizer.from_pretrained(folder).chat_template == tokenizer.chat_template


def test_tensorboard_reads_the_events(megalith):
    flags = "--tensorboard-dir board --metrics-file metrics.jsonl --save out"
    megalith("train", *NEW_RUN, *flags.split(), "--exit-interval", 4)
    megalith("train", "--load", "out", *flags.split())
    events = EventAccumulator(str(megalith.folder / "board")).Reload()
    tags = {"lm loss": "loss", "grad-norm": "grad_norm", "learning-rate": "learning_rate"}
    for tag, field in tags.items():
        scalars = events.Scalars(tag)
        assert [scalar.step for scalar in scalars] == [1, 2, 3, 4, 5, 6]
        expected = [row[field] for row in steps(megalith.folder / "metrics.jsonl")]
        assert [scalar.value for scalar in scalars] == pytest.approx(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"no_rope_layers": [0, 1, 1, 0, 1], "attention_bias": True, "tie_word_embeddings": False},
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    ],
    ids=["usual", "listed", "windows"],
)
def test_smollm3_whose_layers_differ_trains_as_in_transformers(megalith, changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 5}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50}
    ids = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = SmolLM3Config(**sizes, **ids, initializer_range=0.3, **changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(megalith.folder / "model")
    row = torch.randint(50, (1, 24))
    (megalith.folder / "ids.jsonl").write_text(json.dumps({"input_ids": row[0].tolist()}))
    words = ["--load", "model", "--data-path", "ids.jsonl", "--split", "1,0,0", "--save", "out"]
    megalith("train", *words, "--metrics-file", "m")

    model = open_model(megalith.folder / "model")
    loss = model(row, labels=row).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    (step,) = steps(megalith.folder / "m")
    assert step["loss"] == pytest.approx(loss.item(), abs=ROUNDING)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=ROUNDING)
    assert (
        open_model(megalith.folder / "out/iter_0000001").config.no_rope_layers
        == config.no_rope_layers
    )
