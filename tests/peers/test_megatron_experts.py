"""Mixtures of experts that megatron-core wrote at TP 2 x EP 2, and ours in its format."""

import argparse
import json
import re
import subprocess
import sys

import pytest
import torch
from support import megatron_experts_writer as writer
from support.families import MIXTURES
from support.foreign_files import assert_moments_follow_their_weights
from support.megatron_core_writer import TOKENS
from support.pytorch import open_model
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    subprocess.run([sys.executable, writer.__file__, folder], check=True, timeout=600)
    return folder


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
@pytest.mark.parametrize("name", writer.MODELS)
@torch.no_grad()
def test_conversion_gives_its_logits(megalith, written, name, kind):
    megalith("convert", "--load", written / name / kind, "--save", "hf")
    model, expected = open_model(megalith.folder / "hf"), torch.load(written / name / "logits.pt")
    assert model.config.model_type == name and expected.std() > 0.1
    torch.testing.assert_close(model(torch.tensor([TOKENS])).logits[0], expected, atol=2e-5, rtol=0)


def test_its_run_goes_on_only_with_its_moments_and_its_router_flags(megalith, written):
    load = ["--load", written / "deepseek_v3/torch_dist"]
    job = ["train", "--mock-data", "--train-iters", 7]
    assert "--moe-router-enable-expert-bias" in megalith.error(*job, *load)
    load.append("--moe-router-enable-expert-bias")
    assert "--moe-router-bias-update-rate 0.0001" in megalith.error(*job, *load)
    load += ["--moe-router-bias-update-rate", 1e-4]
    assert_moments_follow_their_weights(megalith, *load, iteration=6, steps=5)
    assert "--no-load-optim" in megalith.error(*job, "--load", written / "mixtral/torch")


def test_our_file_holds_its_own_tensors(megalith, written):
    """Those of torch_dist are whole. Ours have the names that Transformer Engine gives them."""
    source = written / "deepseek_v3/torch_dist/iter_0000006"
    megalith("convert", "--load", source, "--save", "one", "--to", "megatron")
    with torch.serialization.safe_globals([argparse.Namespace]):
        ours = torch.load(megalith.folder / "one/release/mp_rank_00/model_optim_rng.pt")
    for key, value in writer.MODELS["deepseek_v3"].items():
        assert getattr(ours["args"], key.replace("num_moe_", "num_")) == value

    dcp_to_torch_save(source, megalith.folder / "theirs.pt")
    theirs = {}
    for key, value in torch.load(megalith.folder / "theirs.pt", weights_only=False).items():
        if re.search("_extra_state|^optimizer", key):
            continue
        key = re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", key)
        key = key.replace("0.pre_mlp_layernorm.", "0.mlp.linear_fc1.layer_norm_")
        if ".experts.experts." in key:
            key = key.replace("experts.experts", "experts")
            theirs |= {f"{key}{i}": expert for i, expert in enumerate(value)}
        else:
            theirs[key] = value
    torch.testing.assert_close(ours["model"], theirs, atol=0, rtol=0)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_returns_unchanged_or_is_refused(megalith, family):
    # transformers scores a group by its best two experts, and Megatron by its share of the choices.
    config = MIXTURES[family] | ({"num_experts_per_tok": 4} if family == "deepseek_v3" else {})
    (megalith.folder / "shape.json").write_text(json.dumps(config))
    job = ["--mock-data", "--train-iters", 1, "--seq-length", 16]
    megalith("train", "--model-config", "shape.json", *job, "--save", "run")
    convert = ["convert", "--load", "run", "--save", "one", "--to", "megatron"]
    if family not in ("mixtral", "qwen3_moe", "deepseek_v3"):
        assert "Megatron has no arguments for" in megalith.error(*convert)
        return
    megalith(*convert)
    megalith("convert", "--load", "one", "--save", "back")
    megalith("convert", "--load", "run", "--save", "first")
    first, back = (open_model(megalith.folder / name) for name in ("first", "back"))
    assert torch.equal(first(torch.tensor([TOKENS])).logits, back(torch.tensor([TOKENS])).logits)
