"""--load-in-4bit, against bitsandbytes, transformers and PEFT."""

import json

import pytest
import torch
from bitsandbytes import functional
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.families import COMMON, FAMILIES
from support.pytorch import PROSE, mean_loss, open_model, training_samples
from support.runs import edit_json, latest, losses
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

LENGTH, ROUNDING = 24, 1e-5
TEXT = ["--data-path", "prose.txt", "--tokenizer-type", "bytes"]
DATA = [*TEXT, "--seq-length", LENGTH]
IDS = [*PROSE.encode(), 256]
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}

# Blocks of 64 cross the ends of these rows, and the MLP's matrices have two nested blocks.
WIDE = {"hidden_size": 96, "intermediate_size": 224, "initializer_range": 0.1}
SHAPES = {
    "qwen2": COMMON | WIDE | {"model_type": "qwen2"},
    "gpt_neox": COMMON | WIDE | {"model_type": "gpt_neox"},
    "gpt2": {"model_type": "gpt2", "vocab_size": 261, "n_embd": 96, "n_layer": 2, "n_head": 4},
    "phi3": COMMON | WIDE | {"model_type": "phi3"},
    "gemma4_small": FAMILIES["gemma4_small"] | WIDE,
    "narrow": COMMON | {"model_type": "llama"},  # It is held dequantised.
}


@pytest.fixture(autouse=True)
def prose(megalith):
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")


def make_base(megalith, family="qwen2"):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[family]))
    model.save_pretrained(megalith.folder / "base")
    return megalith.folder / "base"


def quantized(folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, **settings) if settings else None
    options = {"quantization_config": config} if config else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    for module in model.modules():  # That kernel rounds, and has no gradient.
        module.support_avx512bf16_for_cpu = False
    return model


def save_quantized(megalith, family="qwen2", **settings):
    quantized(make_base(megalith, family), **settings).save_pretrained(megalith.folder / "bnb")
    return quantized(megalith.folder / "bnb")


def loss_of(megalith, name, *flags):
    return megalith.json("eval", "--load", name, *DATA, *flags)["loss"]


def untrained_adapter(megalith):
    words = ["--lora-rank", 2, "--data-kind", "documents", "--train-iters", 1, "--lr", 0]
    megalith("train", "--load", "base", "--load-in-4bit", *DATA, *words, "--save", "adapter")


@pytest.mark.parametrize("family", SHAPES)
def test_our_codes_are_bitsandbytes_own(megalith, family):
    theirs = quantized(make_base(megalith, family), **NF4)
    untrained_adapter(megalith)
    megalith("convert", "--load", "adapter", "--merge-lora", "--fp32", "--save", "merged")
    merged = dict(open_model(megalith.folder / "merged").named_parameters())
    same_scales = []
    for name, weight in theirs.named_parameters():
        ours = merged[name].detach()
        if not hasattr(weight, "quant_state"):
            assert torch.equal(ours, weight)
            continue
        ours = (ours.T if family == "gpt2" else ours).contiguous()
        codes, _ = functional.quantize_4bit(ours, blocksize=64, quant_type="nf4")
        assert torch.equal(codes.flatten(), weight.data.flatten()), name
        values = functional.dequantize_4bit(weight.data, weight.quant_state)
        one_step = 0.9 / 64 * weight.quant_state.state2.absmax.max()  # Of a scale's 8 bits.
        assert (ours - values).abs().max() <= 1.001 * one_step
        same_scales.append(torch.isclose(ours, values, rtol=1e-6).flatten())
    # Its CPU kernel finds a scale's code through a table, which sometimes misses the nearest.
    assert torch.cat(same_scales).float().mean() > 0.99
    assert loss_of(megalith, "base", "--load-in-4bit") == pytest.approx(
        loss_of(megalith, "merged"), abs=ROUNDING
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [(family, NF4) for family in SHAPES]
    + [
        ("qwen2", {"bnb_4bit_quant_type": "fp4"}),
        ("qwen2", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.float32}),
        ("qwen2", NF4 | {"llm_int8_skip_modules": ["model.layers.1.mlp", "k_proj"]}),
    ],
)
def test_its_folders_evaluate_generate_and_convert(megalith, family, settings):
    model = save_quantized(megalith, family, **settings)
    expected = mean_loss(model, IDS, LENGTH)
    assert loss_of(megalith, "bnb") == pytest.approx(expected, abs=ROUNDING)
    megalith("convert", "--load", "bnb", "--save", "dense")
    assert mean_loss(open_model(megalith.folder / "dense"), IDS, LENGTH) == pytest.approx(
        expected, abs=ROUNDING
    )

    ids = IDS[:20]
    words = ["--prompt-tokens", ",".join(map(str, ids)), "--max-new-tokens", 8, "--ignore-eos"]
    for _ in range(8):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    assert (
        megalith.json("generate", "--load", "bnb", *words, "--temperature", 0)["tokens"] == ids[20:]
    )


def test_ten_steps_match_peft(megalith):
    steps, batch, rate, epsilon = 10, 2, 3e-3, 1e-4
    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    model = get_peft_model(save_quantized(megalith, **NF4), config)
    model.save_pretrained(megalith.folder / "start")
    flags = f"""--data-kind documents --train-iters {steps} --global-batch-size {batch}
        --lr {rate} --lr-decay-style constant --weight-decay 0 --clip-grad 0 --adam-eps {epsilon}"""
    megalith("preprocess", "--input", "prose.txt", *TEXT[2:], "--output-prefix", "prose")
    tokens = ["--data-path", "prose_text_document", "--split", 1]
    megalith(
        "train",
        "--load",
        "start",
        *DATA,
        *tokens,
        *flags.split(),
        "--metrics-file",
        "m",
        "--save",
        "run",
    )

    samples = training_samples(megalith, LENGTH, 1234, steps * batch, tokens)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=rate, eps=epsilon, weight_decay=0)
    theirs = []
    for rows in samples.split(batch):
        logits = model.train()(rows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(loss.item())
    assert losses(megalith.folder / "m") == pytest.approx(theirs, abs=1e-4)
    assert theirs[-1] < theirs[0] - 0.5

    expected = pytest.approx(mean_loss(model.eval(), IDS, LENGTH), abs=1e-4)
    ours = PeftModel.from_pretrained(
        quantized(megalith.folder / "bnb"), latest(megalith.folder / "run")
    )
    assert mean_loss(ours, IDS, LENGTH) == expected
    megalith("convert", "--load", "run", "--merge-lora", "--save", "merged")
    assert mean_loss(open_model(megalith.folder / "merged"), IDS, LENGTH) == expected


def test_peft_opens_an_adapter_that_remembers_its_four_bits(megalith):
    base = make_base(megalith)
    untrained_adapter(megalith)
    with pytest.warns(UserWarning, match="load_in_4bit"):
        PeftModel.from_pretrained(quantized(base, **NF4), latest(megalith.folder / "adapter"))


def test_damaged_folders_are_refused(megalith):
    save_quantized(megalith, **NF4)
    path, weight = megalith.folder / "bnb/model.safetensors", "model.layers.0.mlp.up_proj.weight"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    state_name = f"{weight}.quant_state.bitsandbytes__nf4"

    def state(**changes):
        text = json.dumps(json.loads(bytes(tensors[state_name].tolist())) | changes)
        return {state_name: torch.tensor(list(text.encode()), dtype=torch.uint8)}

    for changes, message in [
        (
            {f"{weight}.absmax": tensors[f"{weight}.absmax"][1:].clone()},
            "absmax is not of the size",
        ),
        ({f"{weight}.quant_map": torch.zeros(16)}, "is not bitsandbytes' usual one"),
        (state(blocksize=128), "has blocks of 128 weights"),
        (state(shape=[96, 224]), "config.json makes it [224, 96]"),
        (state(shape=[-1, 2]), "the shape [-1,2]"),
    ]:
        save_file(tensors | changes, path)
        assert message in megalith.error("eval", "--load", "bnb", *DATA)
    save_file(tensors, path)
    assert "add --lora-rank" in megalith.error("train", "--load", "bnb", *DATA)
    edit_json(path.with_name("config.json"), lambda config: config.pop("quantization_config"))
    assert 'has no "quantization_config"' in megalith.error("eval", "--load", "bnb", *DATA)
