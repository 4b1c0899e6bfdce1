"""The retrofit for Dynamic Memory Compression, against autograd in double precision."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from support.families import COMMON
from support.pytorch import open_model, training_samples
from support.runs import latest, steps
from support.token_files import write_token_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

HEAD, LENGTH, SAMPLES, SEED, END = 6, 20, 4, 5, 60
WINDOW, OFFSET, TEMPERATURE = 4, 0.3, 0.5
DATA = ["--data-path", "ids", "--split", 1]
JOB = f"""--seq-length {LENGTH} --global-batch-size {SAMPLES} --micro-batch-size 2 --seed {SEED}
    --lr 0 --clip-grad 0 --adam-beta1 0 --metrics-file m --save out --eod-id {END}
    --dmc-window-size {WINDOW} --dmc-init-val {OFFSET} --dmc-temp {TEMPERATURE}""".split()


def philox(counter, key):
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(0xD2511F53 * counter[0], 2**32),
            divmod(0xCD9E8D57 * counter[2], 2**32),
        )
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter[0]


def logistic_noise(layer, heads, step):
    """[sample, key head, token]"""
    words = [
        [philox([2**32 - 1, t, h, 1 + 3 * layer], [SEED, step]) >> 9 for h in range(heads)]
        for t in range(SAMPLES * LENGTH)
    ]
    return ((torch.tensor(words).double() + 0.5) / 2**23).logit().view(SAMPLES, LENGTH, heads).mT


class SoftDmc(torch.nn.Module):
    """With a `fade` it is the first stage. `starts` marks each document's first token."""

    def __init__(self, attention, starts, fade):
        super().__init__()
        self.own, self.starts, self.fade = attention, starts[:, None], fade

    def forward(self, hidden_states, position_embeddings, **_):
        q, k, v = (
            p(hidden_states).view(SAMPLES, LENGTH, -1, HEAD).transpose(1, 2)
            for p in (self.own.q_proj, self.own.k_proj, self.own.v_proj)
        )
        group, kept = (
            q.shape[1] // k.shape[1],
            torch.tensor([1.0] * (HEAD - 1) + [self.fade or 0.0]),
        )
        if self.fade:
            q, k = q * kept, k * kept
        if hasattr(self.own, "q_norm"):
            q, k = self.own.q_norm(q), self.own.k_norm(k)
        age, document = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH), self.starts.cumsum(-1)
        visible = (age >= 0) & (document[..., None] == document[..., None, :])
        mask = torch.zeros(*k.shape[:3], LENGTH).masked_fill(~visible, -math.inf)
        if not self.fade:
            z = (
                k[..., -1] - OFFSET + logistic_noise(self.own.layer_idx, k.shape[1], 0)
            ) / TEMPERATURE
            z = z.masked_fill(self.starts, -200)
            alpha = z.sigmoid()
            self.merges = (alpha > 0.5) + (alpha - alpha.detach())
            self.merges_in_generation = (k[..., -1] > OFFSET) & ~self.starts
            weight = (q[..., -1].unflatten(1, (-1, group)).mean(2) + OFFSET).sigmoid() + 2**-7
            logs = torch.nn.functional.logsigmoid(z).cumsum(-1)
            linked = (logs[..., None] - logs[..., None, :]).masked_fill(
                (age < 0) | (age >= WINDOW), -math.inf
            )
            shares = (linked + weight.log()[..., None, :]).softmax(-1)
            q, k, v = q * kept, shares @ k * kept, shares @ v
            mask = mask + (age > 0) * torch.nn.functional.logsigmoid(-z.roll(-1, -1))[..., None, :]
        q, k = (each * kept for each in apply_rotary_pos_emb(q, k, *position_embeddings))
        k, v, mask = (each.repeat_interleave(group, 1) for each in (k, v, mask))
        out = (q @ k.mT / math.sqrt(HEAD) + mask).softmax(-1) @ v
        return self.own.o_proj(out.transpose(1, 2).flatten(2)), None


def take_steps(megalith, family, flags, count, **settings):
    """Returns the model and its last batch. Nothing moves, so Adam's mean is the gradient."""
    torch.manual_seed(0)
    config = COMMON | {"model_type": family, "head_dim": HEAD, "eos_token_id": END} | settings
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(megalith.folder / "base")
    lengths = torch.randint(1, 25, (40,)).tolist()
    write_token_file(
        megalith.folder / "ids", [[*torch.randint(END, (n,)).tolist(), END] for n in lengths]
    )
    megalith("train", "--load", "base", *DATA, *JOB, *flags.split())
    return model.double(), training_samples(megalith, LENGTH, SEED, count * SAMPLES, DATA)[
        -SAMPLES:
    ]


def assert_same_gradients(megalith, model):
    ours = load_file(next(latest(megalith.folder / "out").glob("optimizer*.safetensors")))
    pairs = [(ours["exp_avg.tokens.weight"], model.model.embed_tokens.weight.grad)]
    for i, layer in enumerate(model.model.layers):
        parts = [getattr(layer.self_attn.own, f"{x}_proj").weight.grad for x in "qkv"]
        pairs.append((ours[f"exp_avg.blocks.{i}.attention.qkv.weight"], torch.cat(parts)))
    for found, expected in pairs:
        assert expected[HEAD - 1 :: HEAD].abs().max() > 1e-3
        torch.testing.assert_close(
            found.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item()
        )
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert steps(megalith.folder / "m")[-1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)


def language_loss(model, batch, starts, fade=None):
    for layer in model.model.layers:
        layer.self_attn = SoftDmc(layer.self_attn, starts, fade)
    logits = model(batch[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@pytest.mark.parametrize(("family", "packed"), [("llama", False), ("qwen2", True), ("qwen3", True)])
def test_the_later_stages(megalith, family, packed):
    ratio = 1.55 if packed else 1.68  # Some of the sequences reach it.
    flags = f"--train-iters 1 --dmc-finetune --dmc-cr {ratio}" + " --reset-attention-mask" * packed
    model, batch = take_steps(megalith, family, flags, 1)
    starts = (batch[:, :-1].roll(1, 1) == END) & packed | (torch.arange(LENGTH) == 0)
    loss = language_loss(model, batch, starts)
    merged = torch.stack([layer.self_attn.merges for layer in model.model.layers]).mean((0, 2, 3))
    shortfall = (1 - 1 / ratio - merged).relu()
    assert 0 < shortfall.count_nonzero() < SAMPLES
    (loss + shortfall.mean()).backward()
    assert_same_gradients(megalith, model)

    hard = torch.stack([layer.self_attn.merges_in_generation for layer in model.model.layers])
    expected = {
        "loss": loss,
        "dmc_loss": shortfall.mean(),
        "dmc_noisy_compression": 1 / (1 - merged.mean()),
        "cache_compression": 1 / (1 - hard.double().mean()),
    }
    (row,) = steps(megalith.folder / "m")
    assert {key: row[key] for key in expected} == pytest.approx(
        {key: value.item() for key, value in expected.items()}, abs=1e-5
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_first_stage_fades_and_then_clears_the_rows(megalith, family):
    model, batch = take_steps(
        megalith, family, "--train-iters 5 --dmc-is-stage-one --exit-interval 2", 2
    )
    before = model.state_dict()
    loss = language_loss(model, batch, (torch.arange(LENGTH) == 0).expand(SAMPLES, -1), fade=0.75)
    loss.backward()
    assert steps(megalith.folder / "m")[-1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradients(megalith, model)

    megalith("train", "--load", "out", "--save", "out")
    stored = json.loads((latest(megalith.folder / "out") / "dmc.json").read_text())
    assert stored["dmc_is_stage_one"] == "True"
    for name, value in open_model(latest(megalith.folder / "out")).state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            before[name][HEAD - 1 :: HEAD] = 0
        assert torch.equal(value.double(), before[name]), name


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", "--nproc-per-node 4 --tensor-model-parallel-size 2 --zero-stage 3"),
        ("gpt_neox", ""),
        ("qwen3", ""),
    ],
)
def test_a_retrofit_first_rotates_the_queries_off_their_last_channel(megalith, family, layout):
    flags = f"--dmc-retrofit 2 --train-iters 99 --exit-interval 1 {layout}"
    settings = {"rotary_pct": 0.34, "num_key_value_heads": 4} if family == "gpt_neox" else {}
    before = take_steps(megalith, family, flags, 1, **settings)[0]
    batch = training_samples(megalith, LENGTH, SEED, 99 * SAMPLES, DATA)[:SAMPLES]
    after, queries = open_model(latest(megalith.folder / "out")).double(), []
    for name, module in after.named_modules():
        if name.endswith(("q_proj", "query_key_value")):
            module.register_forward_hook(lambda _, __, out: queries.append(out))
    torch.testing.assert_close(
        after(batch[:, :-1]).logits, before(batch[:, :-1]).logits, rtol=0, atol=1e-5
    )
    if family == "qwen3":
        return torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)

    # [layer, token, key head, its queries, channel]
    if family == "gpt_neox":
        pairs = torch.stack(queries).view(2, -1, 4, 3, HEAD)[..., :1, [HEAD - 2, -1]]
    else:
        pairs = torch.stack(queries).view(2, -1, 2, 2, HEAD)[..., [HEAD // 2 - 1, -1]]
    moments = torch.einsum("ltkqa,ltkqb->lkab", pairs, pairs)
    least = torch.linalg.eigvalsh(moments)[..., 0]
    torch.testing.assert_close(moments[..., 1, 1], least, rtol=1e-6, atol=0)


def test_only_the_rows_that_decide_take_the_multiplier(megalith):
    """Adam's first step moves each weight by its rate."""
    flags = """--train-iters 1 --dmc-finetune --lr 1e-3 --dmc-lr-multiplier 20 --weight-decay 0
        --adam-eps 1e-30 --nproc-per-node 4 --tensor-model-parallel-size 2 --zero-stage 1"""
    before = take_steps(megalith, "llama", flags, 1)[0].state_dict()
    for name, value in open_model(latest(megalith.folder / "out")).state_dict().items():
        expected = torch.full(value.shape, 1e-3)
        if "k_proj" in name:
            expected[HEAD - 1 :: HEAD] *= 20
        if "_proj" in name:
            torch.testing.assert_close(
                (value - before[name].float()).abs(), expected, rtol=1e-3, atol=0
            )
