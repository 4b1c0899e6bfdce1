"""Dynamic Memory Compression on Megatron files, against a PyTorch model with no cache at all.

The peer takes the form that DMC is trained in: it keeps every partial mean, and masks those that
a later token would overwrite. Megalith merges in place, so the two share no step.
"""

import json
import math

import pytest
import torch
from support.foreign_files import HEAD, VOCAB, random_model, save_lone
from support.pytorch import PROSE, mean_loss
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

CONTEXT = 640  # More than one pass takes.
BYTES = ("--tokenizer-type", "Bytes")
TEXT = [*PROSE.encode(), 256]


class MaskedDmc(torch.nn.Module):
    def __init__(self, attention, window, offset):
        super().__init__()
        self.own, self.window, self.offset = attention, window, offset

    def forward(self, hidden_states, position_embeddings, **_):
        length = hidden_states.shape[1]
        q, k, v = (
            projection(hidden_states[0]).view(length, -1, HEAD).transpose(0, 1)
            for projection in (self.own.q_proj, self.own.k_proj, self.own.v_proj)
        )
        group = len(q) // len(k)
        self.merges = (k[..., -1] > self.offset) & (torch.arange(length) > 0)
        weights = torch.sigmoid(q[..., -1].view(-1, group, length).mean(1) + self.offset) + 2**-7
        spare = torch.tensor([1.0] * (HEAD - 1) + [0.0])

        run = (~self.merges).cumsum(1)
        same_run = run[:, :, None] == run[:, None]
        age = torch.arange(length)[:, None] - torch.arange(length)
        shares = weights[:, None] * (same_run & (age >= 0) & (age < (self.window or length)))
        shares /= shares.sum(2, keepdim=True)
        q, k = apply_rotary_pos_emb(q * spare, shares @ k * spare, *position_embeddings, 0)
        q, k, v = q[0] * spare, k[0] * spare, shares @ v

        ends_run = ~self.merges.roll(-1, 1)
        visible = (age == 0) | ((age > 0) & ends_run[:, None])
        k, v, visible = (part.repeat_interleave(group, 0) for part in (k, v, visible))
        scores = (q @ k.mT / math.sqrt(HEAD)).masked_fill(~visible, -math.inf)
        return self.own.o_proj((scores.softmax(2) @ v).transpose(0, 1).flatten(1))[None], None


@torch.no_grad()
def merging_model(kv_heads=2):
    """Channel 0 of the stream stays constant, and so serves each decision row as a bias."""
    model = random_model("llama", max_position_embeddings=CONTEXT, num_key_value_heads=kv_heads)
    model.model.embed_tokens.weight[:, 0] = 1
    for depth, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        layer.input_layernorm.weight.fill_(1)
        for output in (attention.o_proj, layer.mlp.down_proj):
            output.weight[0] = 0
            output.weight *= 0.1
        for head in range(kv_heads):
            row = attention.k_proj.weight[head * HEAD + HEAD - 1]
            row *= 3
            row[0] = 1.6 * (2 * depth + head) - 1
        attention.q_proj.weight[HEAD - 1 :: HEAD, 0] = -1.5  # Where the sigmoid is steep.
    return model


def write(megalith, model, name="model_optim_rng.pt", **arguments):
    sizes = {"max_position_embeddings": CONTEXT}
    sizes["num_key_value_heads"] = model.config.num_key_value_heads
    save_lone(model, megalith.folder / name, **sizes, **arguments)
    return ("--load", name)


def with_dmc(model, window, offset):
    for layer in model.model.layers:
        layer.self_attn = MaskedDmc(layer.self_attn, window, offset)
    model.config.use_cache = False
    return model.double()


def merges_of(model):
    """[layer, key head, token], in the last pass."""
    return torch.stack([layer.self_attn.merges for layer in model.model.layers])


@pytest.mark.parametrize(
    ("kv_heads", "window", "offset", "stored", "flags"),
    [
        (2, 12, 5, {"dmc_cr": 4.0}, []),
        (4, 3, 4.5, {"dmc_window_size": 3, "dmc_init_val": 4.5}, []),
        (1, 0, 3, {"dmc_window_size": 3}, ["--dmc-window-size", 0, "--dmc-init-val", 3]),
        (2, 12, 5, {}, ["--generate-dmc"]),
    ],
)
@torch.no_grad()
def test_loss_text_and_compression(megalith, kv_heads, window, offset, stored, flags):
    model = merging_model(kv_heads)
    load = (*write(megalith, model, **stored), *BYTES, *flags)
    plain_loss = mean_loss(model, TEXT, CONTEXT)
    peer = with_dmc(model, window, offset)

    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    ours = megalith.json("eval", *load, "--data-path", "prose.txt")
    assert ours["loss"] == pytest.approx(mean_loss(peer, TEXT, CONTEXT), abs=2e-6)
    assert abs(ours["loss"] - plain_loss) > 1e-4
    merges = merges_of(peer)
    kept = (~merges).double()
    assert ours["cache_compression_by_layer"] == pytest.approx((1 / kept.mean((1, 2))).tolist())
    assert kept.mean(2).min() < 0.2 and kept.mean(2).max() > 0.8
    assert merges.unfold(2, window + 2, 1).all(3).any()  # A run outgrows the window.

    prompts = [PROSE[:540], "Then", PROSE[100:150]]
    (megalith.folder / "prompts.json").write_text(json.dumps(prompts))
    greedy = "--prompt-file prompts.json --temperature 0 --max-new-tokens 20 --ignore-eos --json"
    lines = megalith("generate", *load, *greedy.split()).stdout.split("\n")[:-1]
    for prompt, answer in zip(prompts, map(json.loads, lines), strict=True):
        ids = torch.tensor([[*prompt.encode(), *answer["tokens"][:-1]]])
        assert answer["tokens"] == peer(ids).logits[0, -20:].argmax(1).tolist()
        assert answer["cache_compression"] == pytest.approx(1 / (~merges_of(peer)).double().mean())


def test_merged_entries_take_no_memory(megalith):
    words = ("generate", *write(megalith, merging_model(), dmc_cr=4.0), *BYTES, "--prompt", PROSE)
    words += ("--max-new-tokens", 2, "--ignore-eos", "--dmc-init-val", -3)
    plain, merged = megalith.json(*words, "--no-dmc"), megalith.json(*words)
    assert plain["cache_compression"] == 1 and merged["cache_compression"] > 4
    third = ("--cache-size", f"{plain['cache_bytes'] // 3}B")
    assert megalith.json(*words, *third)["tokens"] == merged["tokens"]
    assert "too small" in megalith.error(*words, *third, "--no-dmc")


@pytest.mark.parametrize(
    ("name", "stored", "flags", "said", "warning"),
    [
        ("a.pt", {}, [], "off (the checkpoint's arguments show none)", None),
        ("a.pt", {"dmc_cr": 8.0}, [], "on (the checkpoint's arguments have dmc_cr = 8)", None),
        ("a.pt", {"dmc_cr": 8.0}, ["--no-dmc"], "off (--no-dmc)", None),
        ("dmc.pt", {"dmc_cr": 8.0, "dmc_is_stage_one": True}, [], "off (its arguments", None),
        ("Llama-2-7B-DMC-4x/model_optim_rng.pt", {}, [], "off", "only the name"),
        ("a.pt", {}, ["--dmc"], "on (--dmc)", "nothing shows"),
        ("a.pt", {}, ["--dmc-window-size", 4], "off", "no effect"),
    ],
    ids=range(7),
)
def test_it_says_whether_and_why(megalith, name, stored, flags, said, warning):
    load = write(megalith, merging_model(), name, **stored)
    done = megalith("generate", *load, *flags, "--prompt-tokens", "1,2,3", "--max-new-tokens", 30)
    assert f"DMC: {said}" in done.stderr
    assert ("; by layer: " in done.stderr) == said.startswith("on")
    assert warning in done.stderr if warning else "warning" not in done.stderr


@pytest.mark.parametrize("target", ["hf", "megatron"])
def test_a_converted_copy_merges_as_the_original_does(megalith, target):
    load = write(megalith, merging_model(), dmc_cr=4.0, dmc_window_size=3, dmc_init_val=1.0)
    megalith("convert", *load, "--save", "copy", "--to", target)
    words = ["--prompt-tokens", "1,2,3", "--max-new-tokens", 30, "--temperature", 0, "--ignore-eos"]
    original, copy = (megalith.json("generate", *m, *words) for m in (load, ["--load", "copy"]))
    assert copy["tokens"] == original["tokens"]
    assert copy["cache_compression"] == original["cache_compression"] > 1


def test_a_lone_file_finds_the_nearest_tokenizer(megalith):
    load = write(megalith, merging_model(), "models/llama/release/mp_rank_00/model_optim_rng.pt")
    words = ("generate", *load, "--prompt", "The", "--max-new-tokens", 2)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    assert len(letters) <= VOCAB
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    save = PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained

    save(megalith.folder)  # Too far up to be this model's.
    assert "--tokenizer-model" in megalith.error(*words)
    for folder in ("models", "models/llama"):
        save(megalith.folder / folder)
        assert f"{folder}/tokenizer.json" in megalith(*words).stderr
    assert "models/tokenizer.json" in megalith(*words, "--tokenizer-model", "models").stderr
