"""FP8, against PyTorch's float8 types and a PyTorch model that rounds where we do."""

from statistics import median

import pytest
import torch
from safetensors.torch import load_file
from support.pytorch import PROSE, training_samples
from support.runs import GOLDENS, steps
from transformers import AutoModelForCausalLM, LlamaConfig

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LENGTH = WIDTH = 128


def test_the_casts_that_every_back_end_is_held_to_are_pytorchs():
    """Ours saturate, as a GPU's do, and keep an infinity from passing for a number."""
    values = torch.arange(65536, dtype=torch.int32).to(torch.uint16).view(torch.bfloat16)
    ours = torch.frombuffer(bytearray((GOLDENS / "fp8/casts.bin").read_bytes()), dtype=torch.uint8)
    for codes, dtype in zip(ours.split(65536), (E4M3, E5M2), strict=True):
        largest, plain = torch.finfo(dtype).max, values.to(dtype)
        in_range = values.isfinite() & plain.float().isfinite()
        assert torch.equal(codes[in_range], plain.view(torch.uint8)[in_range])
        beyond = values.isfinite() & (values.abs() > largest)
        assert torch.equal(
            codes.view(dtype).float()[beyond], largest * values[beyond].sign().float()
        )
        assert codes.view(dtype).float()[~values.isfinite()].isnan().all()


def rounded(x, dtype, block=None, amax=None):
    """x as it is after a cast with one scale, or with a power of two for each block."""
    largest = torch.tensor(torch.finfo(dtype).max)
    rows, columns = block or x.shape
    blocks = x.reshape(-1, rows, x.shape[1] // columns, columns)
    amax = blocks.abs().amax((1, 3), keepdim=True) if amax is None else amax
    scale = torch.where(amax > 0, largest / amax, 1)
    if block:
        scale = torch.ldexp(torch.ones_like(scale), torch.frexp(scale).exponent - 1)
    codes = (blocks * scale).clamp(-largest, largest).to(dtype)
    return (codes.double() * (1 / scale).double()).reshape(x.shape)


class Fp8Linear:
    """One matmul for all of `layers`, which then each return their own columns."""

    def __init__(self, layers, settings, sums):
        self.layers, self.settings, self.sums, self.history = layers, settings, sums, {}
        for index, layer in enumerate(layers):
            layer.forward = lambda x, index=index: self.forward(x, index)

    def cast(self, x, name):
        """The operands that sum along x's rows, and along its columns."""
        dtype = E5M2 if (name, self.settings["format"]) == ("dy", "hybrid") else E4M3
        if self.settings["recipe"] == "blockwise":
            block = (128 if name == "w" else 1, 128)
            return rounded(x, dtype, block), rounded(x.T, dtype, block)
        delayed = self.settings["recipe"] == "delayed" and name != "w"
        earlier = self.history.setdefault(name, [])
        amax = 2 ** self.settings["margin"] * max(earlier) if delayed and earlier else None
        earlier.append(x.abs().max())
        return rounded(x, dtype, amax=amax), rounded(x, dtype, amax=amax).T

    def product(self, a, b):
        return (a.to(self.sums) @ b.to(self.sums).T).float()

    def forward(self, x, index):
        linear = self

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(context, x, w):
                (x, context.x), (w, context.w) = linear.cast(x, "x"), linear.cast(w, "w")
                return linear.product(x, w)

            @staticmethod
            def backward(context, dy):
                rows, columns = linear.cast(dy, "dy")
                return linear.product(rows, context.w), linear.product(columns, context.x)

        if index == 0:
            y = Function.apply(x[0], torch.cat([layer.weight for layer in self.layers]))
            self.parts = y[None].split([layer.out_features for layer in self.layers], -1)
        return self.parts[index]


def pytorch_step(folder, samples, settings, sums):
    """The last sample's loss and gradients, by our names."""
    kernel = "sdpa" if sums == torch.float32 else "eager"  # Another order for attention's sums.
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=kernel).train()
    (block,) = model.model.layers
    attention, mlp = block.self_attn, block.mlp
    linears = {
        "attention.qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
        "attention.out": [attention.o_proj],
        "mlp.up": [mlp.gate_proj, mlp.up_proj],
        "mlp.down": [mlp.down_proj],
    }
    for layers in linears.values() if settings else ():
        Fp8Linear(layers, settings, sums)
    for sample in samples:
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(sample[None, :-1]).logits[0], sample[1:])
        loss.backward()
    gradients = {
        f"blocks.0.{name}.weight": torch.cat([layer.weight.grad for layer in layers])
        for name, layers in linears.items()
    }
    gradients["blocks.0.norm1.weight"] = block.input_layernorm.weight.grad
    return loss.item(), {**gradients, "tokens.weight": model.model.embed_tokens.weight.grad}


def distance(step, other):
    errors = [(step[1][name] - want).norm() / want.norm() for name, want in other[1].items()]
    return max(abs(step[0] / other[0] - 1), *map(float, errors))


@pytest.mark.parametrize(
    ("recipe", "fp8_format", "margin"),
    [
        ("tensorwise", "hybrid", 0),
        ("delayed", "hybrid", 0),
        ("delayed", "e4m3", 1),
        ("blockwise", "e4m3", 0),
    ],
)
def test_a_step_matches_pytorch_with_the_same_roundings(megalith, recipe, fp8_format, margin):
    """Where two orders of summation round one value to different FP8 neighbours, everything after
    it moves too. So some seeds agree to fp32 rounding, and the others only as two PyTorch models
    with different orders of summation do."""
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    megalith("preprocess", "--input", "prose.txt", "--output-prefix", "p", "--tokenizer-type=bytes")
    data = ["--data-path", "p_text_document", "--split", "1,0,0"]
    settings = {"recipe": recipe, "format": fp8_format, "margin": margin}
    # At a rate of 0 the second step has the first's weights, and exp_avg is its gradient.
    words = f"""--fp32 --fp8-format {fp8_format} --fp8-recipe {recipe} --fp8-margin {margin}
        --seq-length {LENGTH} --global-batch-size 1 --train-iters 2 --lr 0 --adam-beta1 0
        --clip-grad 0 --seed 5 --metrics-file m"""
    samples = training_samples(megalith, LENGTH, 5, 2, data)
    ours, theirs = [], []
    for seed in range(12):
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=260,
            hidden_size=WIDTH,
            intermediate_size=WIDTH,
            num_hidden_layers=1,
            num_attention_heads=2,
            initializer_range=0.1,
        )
        folder = megalith.folder / f"model{seed}"
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        result = megalith.json("train", "--load", folder, *data, *words.split(), "--save", seed)
        (state,) = (megalith.folder / result["checkpoint"]).glob("optimizer-*.safetensors")
        gradients = {name.removeprefix("exp_avg."): g for name, g in load_file(state).items()}
        step = steps(megalith.folder / "m")[-1]["loss"], gradients
        exact = pytorch_step(folder, samples, settings, torch.float64)
        ours.append(distance(step, exact))
        theirs.append(distance(pytorch_step(folder, samples, settings, torch.float32), exact))
    without_fp8 = distance(pytorch_step(folder, samples, None, None), exact)
    for name, values in {"ours": ours, "PyTorch's": theirs}.items():
        print(f"\n{name}: {min(values):.0e}, median {median(values):.0e}, {max(values):.0e}")
    assert min(ours) < max(1e-5, median(theirs))
    assert max(ours) < without_fp8 / 2
