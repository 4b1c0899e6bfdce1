"""Adapters, against PEFT itself."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support.pytorch import PROSE, mean_loss, open_model, training_samples
from support.runs import GOLDENS, edit_json, steps

ROUNDING = 1e-5
DATA = ["--data-path", "p_text_document", "--split", "1,0,0"]
LENGTH = 15
TOKENS = "trainable_token_indices"
ON_EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
RECIPE = (
    f"--seq-length {LENGTH} --global-batch-size 4 --micro-batch-size 2 --train-iters 10 --seed 5 "
    "--lr 3e-3 --lr-decay-style constant --clip-grad 0.3 --weight-decay 0.1 --adam-eps 1e-4 "
    "--metrics-file metrics.jsonl --save out"
).split()
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")


@pytest.fixture(autouse=True)
def ids(megalith):
    """Those of p_text_document, which fit the goldens' vocabularies."""
    text = "".join(chr(14 + ord(c) % 15) for c in PROSE)
    (megalith.folder / "p.txt").write_text(text)
    megalith("preprocess", "--input", "p.txt", "--output-prefix", "p", "--tokenizer-type=bytes")
    return list(text.encode())


def peft_adapter(megalith, base, vocab=None, **settings):
    """One of PEFT's own, with B away from zero, saved as `adapter`."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", **settings})
    model = open_model(GOLDENS / base)
    model.resize_token_embeddings(vocab)
    model = get_peft_model(model, config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(megalith.folder / "adapter")
    return model


def our_loss(megalith, model):
    return megalith.json("eval", "--load", model, *DATA[:2], "--seq-length", LENGTH)["loss"]


def assert_same_steps(megalith, model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight], "weight_decay": 0 if "trainable_tokens" in name else 0.1}
        for name, weight in model.named_parameters()
        if weight.requires_grad
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-4)
    ours = steps(megalith.folder / "metrics.jsonl")
    samples = training_samples(megalith, LENGTH, 5, 40, DATA)
    for row, batch in zip(ours, samples.split(4), strict=True):
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.3)
        optimizer.step()
        assert row["loss"] == pytest.approx(loss.item(), abs=ROUNDING)
        assert row["grad_norm"] == pytest.approx(norm.item(), rel=ROUNDING)


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("gpt2", {"target_modules": "all-linear"}),
        ("neox_parallel", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama3", {"target_modules": "all-linear"}),
        # At this rank the As leave no gaps in memory, so they are stacked.
        ("llama3", {"target_modules": "all-linear", "r": 64, "lora_alpha": 20}),
        ("qwen3", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("gpt2", {TOKENS: [20, 21, 22, 16, 15, 0, 28]}),
        ("llama3", {TOKENS: [14, 25]}),
        ("llama3", {TOKENS: {"embed_tokens": [17, 18], "lm_head": [26, 18, 19]}}),
        ("neox_parallel", {TOKENS: {"embed_in": [17, 18], "lm_head": [17, 18]}}),
        # Other tokens for a tied head untie it.
        ("qwen3", {TOKENS: {"embed_tokens": [17, 18], "lm_head": [18, 25]}}),
        ("qwen3", {TOKENS: {"lm_head": [16]}}),
        ("mixtral", ON_EXPERTS),
        ("granite_moe", ON_EXPERTS | {"target_parameters": ["experts.down_proj"]}),
        ("gemma4_moe", ON_EXPERTS | {"target_parameters": ["experts.gate_up_proj"]}),
        ("gpt_oss", ON_EXPERTS),
        ("deepseek_v3", ON_EXPERTS | {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa"]}),
    ],
)
def test_ten_steps_match_and_each_loads_the_others(megalith, ids, base, settings):
    model = peft_adapter(megalith, base, **settings)
    result = megalith.json("train", "--load", "adapter", *DATA, *RECIPE)
    assert_same_steps(megalith, model)

    ours = PeftModel.from_pretrained(
        open_model(GOLDENS / base), megalith.folder / result["checkpoint"]
    )
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=ROUNDING)

    megalith("convert", "--load", "out", "--merge-lora", "--save", "merged")
    tokens = torch.tensor([ids[:LENGTH]])
    merged = open_model(megalith.folder / "merged")
    torch.testing.assert_close(merged(tokens).logits, ours(tokens).logits, rtol=0, atol=2e-5)
    assert our_loss(megalith, "out") == pytest.approx(mean_loss(ours, ids, LENGTH), abs=ROUNDING)


def test_the_fused_adapter_is_three_of_pefts_with_one_a(megalith):
    base = GOLDENS / "llama3"
    lora = ["--lora-rank", 4, "--lora-target-modules", "qkv_proj", "o_proj", "--save-iters", 0]
    log = megalith("train", "--load", base, *DATA, *RECIPE, *lora).stderr
    model = PeftModel.from_pretrained(
        open_model(base), megalith.folder / "out/iter_0000000", is_trainable=True
    )
    for layer in model.base_model.model.model.layers:
        attention = layer.self_attn
        a = attention.q_proj.lora_A.default.weight
        assert 0.8 < a.abs().max() * a.shape[1] ** 0.5 <= 1
        for other in (attention.k_proj, attention.v_proj):
            assert torch.equal(other.lora_A.default.weight, a)
            other.lora_A.default.weight = a
    assert f"training {model.get_nb_trainable_parameters()[0]:,} of them" in log
    assert_same_steps(megalith, model)


@pytest.mark.parametrize(
    ("base", "saved"), [("llama3", ["embed_tokens", "lm_head"]), ("gpt2", ["lm_head"])]
)
def test_a_saved_embedding_or_head_takes_the_bases_place(megalith, ids, base, saved):
    model = peft_adapter(megalith, base, modules_to_save=saved)
    expected = pytest.approx(mean_loss(model, ids, LENGTH), abs=ROUNDING)
    assert our_loss(megalith, "adapter") == expected
    megalith("convert", "--load", "adapter", "--merge-lora", "--save", "merged")
    assert mean_loss(open_model(megalith.folder / "merged"), ids, LENGTH) == expected


@pytest.mark.parametrize("rounded", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj"], "lora_alpha": 500, TOKENS: [3, 18]},
        {"target_modules": ["down_proj"], "lora_alpha": 500, "modules_to_save": ["lm_head"]},
    ],
)
def test_a_merges_rounding_is_measured_where_the_adapter_acts(megalith, settings, rounded):
    """The base is fp32, so the rounding changes the other weights too."""
    merged = peft_adapter(megalith, "llama3", **settings).merge_and_unload().state_dict()
    base, errors = open_model(GOLDENS / "llama3").state_dict(), []
    small = {"bf16": torch.bfloat16, "fp16": torch.float16}[rounded]
    for in_blocks in (True, False):
        slips, updates = [torch.zeros(1)], [torch.full([1], 1e-30)]
        for name in (name for name in base if (".layers." in name) == in_blocks):
            changed = (merged[name] != base[name]).reshape(len(base[name]), -1).any(1)
            exact = merged[name][changed].flatten()
            slips.append(exact.to(small).double() - exact.double())
            updates.append(exact.double() - base[name][changed].flatten().double())
        errors.append((torch.cat(slips).norm() / torch.cat(updates).double().norm()).item())
    merge = ["convert", "--load", "adapter", "--merge-lora", "--save", "merged", f"--{rounded}"]
    assert megalith.json(*merge)["rounding_error"] == pytest.approx(max(errors), rel=1e-3)
    assert 0 < max(errors) < 0.1


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("base", ["llama3", "gpt2"])
def test_pefts_tokens_on_a_resized_model_load(megalith, ids, base):
    """PEFT then saves both matrices too, as they were before training."""
    model = peft_adapter(megalith, base, vocab=31, trainable_token_indices=[30, 18, 29])
    expected = pytest.approx(mean_loss(model, ids, LENGTH), abs=ROUNDING)
    assert our_loss(megalith, "adapter") == expected
    megalith("convert", "--load", "adapter", "--merge-lora", "--save", "merged")
    assert mean_loss(open_model(megalith.folder / "merged"), ids, LENGTH) == expected


@pytest.mark.parametrize("base", ["llama3", "llama_biased"])
def test_named_tokens_start_as_the_bases_and_train_as_pefts(megalith, base):
    """The second base pads with token 2, whose row learns only as a part of the head."""
    (megalith.folder / "p.txt").write_text("".join(chr(1 + ord(c) % 8) for c in PROSE))
    megalith("preprocess", "--input", "p.txt", "--output-prefix", "p", "--tokenizer-type=bytes")
    lora = ["--lora-rank", 4, "--lora-trainable-tokens", 1, 2, 3, 7, "--save-iters", 0]
    log = megalith("train", "--load", GOLDENS / base, *DATA, *RECIPE, *lora).stderr
    start = megalith.folder / "out/iter_0000000"
    model = PeftModel.from_pretrained(open_model(GOLDENS / base), start, is_trainable=True)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(model(tokens).logits, open_model(GOLDENS / base)(tokens).logits)
    assert f"training {model.get_nb_trainable_parameters()[0]:,} of them" in log
    assert_same_steps(megalith, model)


def test_an_old_pickled_adapter_loads(megalith, ids):
    model = peft_adapter(megalith, "mistral")
    model.save_pretrained(megalith.folder / "old", safe_serialization=False)
    assert our_loss(megalith, "old") == pytest.approx(mean_loss(model, ids, LENGTH), abs=ROUNDING)


def test_other_variants_and_other_bases_are_refused(megalith):
    def error():
        return megalith.error("eval", "--load", "adapter", *DATA[:2])

    peft_adapter(megalith, "llama3", use_dora=True)
    assert '"use_dora": true' in error()
    peft_adapter(megalith, "llama3", target_modules=["q_proj", "embed_tokens"])
    assert "embed_tokens" in error()
    peft_adapter(megalith, "llama3")
    config = megalith.folder / "adapter/adapter_config.json"
    edit_json(config, lambda c: c.update(r=4))
    assert "at rank 4 needs" in error()
    edit_json(config, lambda c: c.update(base_model_name_or_path=str(GOLDENS / "gpt2")))
    assert "adapts no matrix" in error()
