"""DeepSeek's FP8 weights and gpt-oss's MXFP4 ones, against transformers' own decoding of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import MIXTURES
from support.runs import edit_json
from transformers import AutoConfig, AutoModelForCausalLM

BLOCK = [4, 2]


def write_model(folder, config, quantization, quantize):
    """`quantize(name, tensor)` returns the tensors that take its place."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).bfloat16().save_pretrained(
        folder
    )
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantize(name, tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", lambda c: c.update(quantization_config=quantization))


def random_fp8(name, tensor):
    if "proj" not in name:
        return {name: tensor}
    grid = [size // block for size, block in zip(tensor.shape, BLOCK, strict=True)]
    codes = torch.randint(254, tensor.shape, dtype=torch.uint8)
    codes += codes >= 0x7F  # Every code but the two NaNs.
    return {name: codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(grid) / 300}


def random_mxfp4(name, tensor):
    if not name.endswith("_proj"):
        return {name: tensor}
    grid = [len(tensor), tensor.shape[2], tensor.shape[1] // 32]
    return {
        f"{name}_blocks": torch.randint(256, [*grid, 16], dtype=torch.uint8),
        f"{name}_scales": torch.randint(118, 124, grid, dtype=torch.uint8),
    }


MODELS = {
    "fp8": (
        MIXTURES["deepseek_v3"] | {"q_lora_rank": 12, "kv_lora_rank": 8},
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
        random_fp8,
    ),
    "mxfp4": (
        MIXTURES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 32},
        {"quant_method": "mxfp4"},
        random_mxfp4,
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_weights_are_those_that_transformers_decodes(megalith, kind):
    write_model(megalith.folder / "small", *MODELS[kind])
    megalith("convert", "--load", "small", "--save", "plain")
    assert "quantization_config" not in json.loads(
        (megalith.folder / "plain/config.json").read_text()
    )
    shutil.copytree(megalith.folder / "small", megalith.folder / "theirs")
    edit_json(
        megalith.folder / "theirs/config.json",
        lambda c: c["quantization_config"].update(dequantize=True),
    )
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(
            megalith.folder / name, dtype=torch.bfloat16
        ).state_dict()
        for name in ("plain", "theirs")
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    job = ["--mock-data", "--train-iters", 1, "--seq-length", 8, "--lora-rank", 2, "--bf16"]
    losses = [megalith.json("train", "--load", name, *job)["loss"] for name in ("small", "plain")]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("kind", "lost", "message"),
    [("fp8", "scale_inv", "F8_E4M3"), ("mxfp4", "_scales", "_scales; the weights are incomplete")],
)
def test_codes_without_their_scales_are_refused(megalith, kind, lost, message):
    write_model(megalith.folder / "small", *MODELS[kind])
    tensors = load_file(path := megalith.folder / "small/model.safetensors")
    del tensors[next(name for name in tensors if name.endswith(lost))]
    save_file(tensors, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    assert message in megalith.error("convert", "--load", "small", "--save", "plain")


def test_another_block_size_is_refused(megalith):
    write_model(megalith.folder / "small", *MODELS["fp8"])
    edit_json(
        megalith.folder / "small/config.json",
        lambda c: c["quantization_config"].update(weight_block_size=[128, 128]),
    )
    assert "weight_block_size" in megalith.error("convert", "--load", "small", "--save", "plain")
