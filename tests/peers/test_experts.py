"""Mixtures of experts against transformers: the router's losses, and the files."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.families import MIXTURES
from support.pytorch import open_model
from support.runs import LLAMA, latest, steps
from support.token_files import write_token_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

LENGTH = 24
IDS = torch.randint(61, (LENGTH + 1,), generator=torch.Generator().manual_seed(0))
DATA = ["--data-path", "ids", "--split", 1, "--seq-length", LENGTH, "--micro-batch-size", 1]


@pytest.fixture(autouse=True)
def ids(megalith):
    write_token_file(megalith.folder / "ids", [IDS.tolist()])


@pytest.mark.parametrize(
    ("flags", "family"),
    [("", "mixtral"), ("--qk-layernorm --moe-router-pre-softmax --moe-layer-freq 2", "qwen3_moe")],
)
def test_a_model_from_flags_has_its_losses_and_their_gradient(megalith, flags, family):
    shape = f"{LLAMA} --num-layers 3 --hidden-size 32 --vocab-size 61 --num-experts 5 {flags}"
    words = [*DATA, "--train-iters", 1, "--hidden-dropout", 0, "--attention-dropout", 0]
    megalith("train", *shape.split(), *words, "--init-method-std", 0.2, "--save", "base")
    model = open_model(latest(megalith.folder / "base"))
    assert model.config.model_type == family

    out = model(IDS[None, :-1], output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(out.logits[0], IDS[1:])
    balance = [load_balancing_loss_func((each,), 5, 2) / 2 for each in out.router_logits]
    z_loss = sum(each.logsumexp(-1).square().mean() for each in out.router_logits)
    (loss + 0.7 * sum(balance) + 0.3 * z_loss).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])

    words += ["--moe-aux-loss-coeff", 0.7, "--moe-z-loss-coeff", 0.3, "--metrics-file", "m"]
    megalith("train", "--load", "base", "--finetune", *words, "--no-save")
    (ours,) = steps(megalith.folder / "m")
    assert [ours["loss"], ours["load_balancing_loss"], ours["grad_norm"]] == pytest.approx(
        [loss.item(), (sum(balance) / len(balance)).item(), norm.item()], rel=1e-5
    )


@pytest.mark.parametrize("family", MIXTURES)
def test_the_names_that_transformers_has_in_memory_load_too(megalith, family):
    (megalith.folder / "shape.json").write_text(json.dumps(MIXTURES[family]))
    megalith("train", "--model-config", "shape.json", *DATA, "--train-iters", 1, "--save", "run")
    model = open_model(latest(megalith.folder / "run"))
    model.save_pretrained(megalith.folder / "fused", save_original_format=False)
    tensors = load_file(megalith.folder / "fused/model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    data = ["--data-path", "ids", "--seq-length", LENGTH]
    losses = [megalith.json("eval", "--load", name, *data)["loss"] for name in ("run", "fused")]
    assert losses[0] == losses[1]
