#!/usr/bin/env python3
"""Records what PyTorch and transformers compute, for tests/train/parity_test.cc to reproduce.

Each variant gets a Hugging Face folder of random weights. Beside them lie:

    run.json               the token ids, AdamW's settings, and each step's loss and gradient norm
    logits.safetensors     of the first batch
    gradients.safetensors  of the first batch's mean loss, named and laid out like the weights
    final.safetensors      the weights after the last step
"""

import argparse
import copy
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

STEPS = 10
SAMPLES = 3  # In a step.
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.1
BETAS = (0.9, 0.95)
# Adam scales any gradient up to a full step, even one that is only rounding error, as that of a
# key's bias is. An epsilon far above rounding keeps such weights comparable.
EPSILON = 1e-4
LEAST_MARGIN = 2e-5  # Nearer to a tie than this, rounding could choose another expert.


@dataclass(frozen=True)
class Sizes:
    head: int  # The width is three of these.
    mlp: int
    vocab: int
    length: int
    window: int


# None is a multiple of a vector's width. The large ones span several attention tiles, and several
# of the chunks in which the output head and the decoder work.
SIZES = {
    "small": Sizes(head=6, mlp=11, vocab=29, length=13, window=5),
    "large": Sizes(head=22, mlp=101, vocab=331, length=301, window=83),
}


def variants(sizes: Sizes) -> dict[str, dict[str, Any]]:
    """The config of each variant. Epsilons and rotary bases differ from the classes' defaults."""
    width = 3 * sizes.head
    shared = {
        "hidden_size": width,
        "intermediate_size": sizes.mlp,
        "num_hidden_layers": 2,
        "max_position_embeddings": 4 * sizes.length,
    }
    rope = {"rope_type": "default", "rope_theta": 100.0}
    neox = shared | {"model_type": "gpt_neox", "num_attention_heads": 2, "layer_norm_eps": 1e-3}
    kin = shared | {
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-3,
        "rope_parameters": rope,
        "tie_word_embeddings": True,
    }
    llama3 = {  # One frequency is spared, one is slowed, and those between are blended.
        "rope_type": "llama3",
        "factor": 8.0,
        "original_max_position_embeddings": 32,
        "low_freq_factor": 0.5,
        "high_freq_factor": 4.0,
    }
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": sizes.window}
    yarn |= {"beta_fast": 0.5, "beta_slow": 0.05}
    longrope = {
        "rope_type": "longrope",
        "partial_rotary_factor": 4.5 / sizes.head,
        "short_factor": [1.0, 1.2],
        "long_factor": [1.5, 7.0],
    }
    sliding, full = "sliding_attention", "full_attention"
    windowed = kin | {"sliding_window": sizes.window, "layer_types": [sliding, full]}
    gemma = windowed | {"head_dim": sizes.head + 2, "final_logit_softcapping": 2.0}
    proportional = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 30.0}
    gemma4 = gemma | {
        "model_type": "gemma4_text",
        "global_head_dim": sizes.head + 6,
        "rope_parameters": {sliding: rope, full: proportional},
    }
    dense = {
        "gpt2": {
            "model_type": "gpt2",
            "n_embd": width,
            "n_inner": sizes.mlp,
            "n_layer": 2,
            "n_head": 2,
            "n_positions": sizes.length + 2,
            "layer_norm_epsilon": 1e-3,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
        "neox_parallel": neox | {"rope_parameters": rope | {"partial_rotary_factor": 0.5}},
        "neox_sequential": neox
        | {
            "use_parallel_residual": False,
            "attention_bias": False,
            "hidden_act": "gelu_fast",
            "rope_parameters": rope | {"partial_rotary_factor": 0.75},
        },
        "llama3": kin
        | {
            "model_type": "llama",
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": sizes.head,
            "rope_parameters": rope | llama3,
            "tie_word_embeddings": False,
        },
        "llama_biased": kin
        | {
            "model_type": "llama",
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": 2,
            "rope_parameters": rope | {"rope_type": "linear", "factor": 2.5},
        },
        "mistral": kin | {"model_type": "mistral", "sliding_window": sizes.window},
        "qwen2": kin
        | {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "sliding_window": sizes.window,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "qwen3": kin
        | {"model_type": "qwen3", "num_attention_heads": 2, "head_dim": sizes.head + 4},
        "smollm3": kin
        | {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
        "gemma2": gemma
        | {"model_type": "gemma2", "query_pre_attn_scalar": 11, "attn_logit_softcapping": 1.5},
        "gemma3": gemma
        | {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": 11,
            "rope_parameters": {sliding: rope, full: {"rope_type": "linear", "factor": 8.0}},
        },
        "gemma4": gemma4
        | {
            "num_key_value_heads": 3,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
        "gemma4_small": gemma4
        | {
            "num_hidden_layers": 5,
            "layer_types": [sliding, full, sliding, sliding, full],
            "num_kv_shared_layers": 3,
            "rms_norm_eps": 0.03,  # A layer's own branch can be tiny, and a norm follows it.
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 7,
            "vocab_size_per_layer_input": sizes.vocab,
        },
        "phi3": kin
        | {
            "model_type": "phi3",
            "pad_token_id": 2,
            "sliding_window": sizes.window + 2,
            "original_max_position_embeddings": sizes.window,
            "rope_parameters": rope | longrope,
        },
        "granite": kin
        | {
            "model_type": "granite",
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.15,
            "logits_scaling": 1.7,
            "mlp_bias": True,
        },
        "olmo2": kin | {"model_type": "olmo2", "tie_word_embeddings": False},
        "olmo3": windowed
        | {"model_type": "olmo3", "rope_parameters": {sliding: rope, full: rope | yarn}},
        "ministral3": kin
        | {
            "model_type": "ministral3",
            "head_dim": sizes.head + 2,
            "rope_parameters": rope
            | yarn
            | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.7},
        },
        "qwen3_5": kin
        | {
            "model_type": "qwen3_5_text",
            "head_dim": 2 * sizes.head + 4,
            "layer_types": ["linear_attention", full],
            "rope_parameters": rope | {"partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]},
            "rms_norm_eps": 0.03,  # The rule's first outputs are tiny, and a norm follows them.
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": sizes.head + 3,
            "linear_value_head_dim": sizes.head + 1,
        },
    }
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    qwen = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": sizes.head + 1}
    deepseek = {
        "model_type": "deepseek_v3",
        "hidden_size": 3 * sizes.head,
        "intermediate_size": sizes.mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "max_position_embeddings": 4 * sizes.length,
        "q_lora_rank": sizes.head + 1,
        "kv_lora_rank": sizes.head + 3,
        "qk_nope_head_dim": sizes.head - 1,
        "qk_rope_head_dim": 4,
        "v_head_dim": sizes.head + 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 5,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "rope_parameters": rope | yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
    }
    return dense | {
        "gemma4_moe": dense["gemma4"]
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 7,
        },
        "gpt_oss": windowed
        | experts
        | {
            "model_type": "gpt_oss",
            "head_dim": sizes.head + 2,
            "swiglu_limit": 1.2,
            "rope_parameters": rope | yarn | {"truncate": False},
        },
        "deepseek_v3": deepseek,
        # As Moonlight is, but for the biases and the order of the rotary channels.
        "moonlight": deepseek
        | {
            "q_lora_rank": None,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "n_shared_experts": 2,
            "norm_topk_prob": False,
            "attention_bias": True,
            "rope_interleave": False,
            "rope_parameters": rope,
        },
        "mixtral": dense["mistral"] | experts | {"model_type": "mixtral"},
        "qwen3_moe": dense["qwen3"] | qwen | {"model_type": "qwen3_moe", "mlp_only_layers": [1]},
        "qwen3_5_moe": dense["qwen3_5"]
        | qwen
        | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": sizes.mlp},
        "granite_moe": dense["granite"] | experts | {"model_type": "granitemoe", "mlp_bias": False},
    }


def random_model(config: dict[str, Any]) -> Any:
    """Gains of 1, biases of 0 and tiny matrices would hide most mistakes, so none is left so."""
    auto: Any = transformers.AutoModelForCausalLM
    # The default attention leaves out Gemma 2's cap on the scores.
    attention = "eager" if config["model_type"] == "gemma2" else None
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    # The grouped matmul takes only aligned sizes.
    model = auto.from_config(
        settings, attn_implementation=attention, experts_implementation="eager"
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2 or ".experts." in name:
                weight.normal_(0, model.config.hidden_size**-0.5)
            elif name.endswith("A_log"):  # Slow decay, so that distant tokens matter.
                weight.normal_(-3, 1)
            else:  # Around the class's own start, which is 0 where a gain is 1 + the weight.
                is_gain = weight.ndim == 1 and not name.endswith("bias") and bool(weight.any())
                weight.normal_(1 if is_gain else 0, 0.3)
            # Gemma 4 scales neither its scores nor its branches. With gains near 1, one rounding of
            # the weights moves PyTorch's own tenth gradient norm by a quarter.
            if config["model_type"] == "gemma4_text" and ("q_norm" in name or ".post_" in name):
                weight *= 0.3
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.2)
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.1)
    return model.train()


def save_like_weights(model: Any, tensors: list[torch.Tensor], path: Path) -> None:
    """Goes through save_pretrained, because the names in a file are not always those in memory."""
    twin = copy.deepcopy(model)
    for weight, tensor in zip(twin.parameters(), tensors, strict=True):
        weight.data = tensor.detach()
    with tempfile.TemporaryDirectory() as scratch:
        twin.save_pretrained(scratch)
        path.write_bytes((Path(scratch) / "model.safetensors").read_bytes())


def watch_margins(model: Any) -> list[float]:
    """Collects how near each router comes to a tie between an expert that it takes and the next."""
    margins = [math.inf]

    def note_gap(scores: torch.Tensor, count: int) -> None:
        if count < scores.shape[-1]:
            best = scores.topk(count + 1).values
            margins.append((best[..., -2] - best[..., -1]).min().item())

    def note(router: Any, inputs: Any, outputs: Any) -> None:
        if hasattr(router, "per_expert_scale"):
            return note_gap(outputs[0].log(), outputs[2].shape[-1])
        logits = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        if hasattr(router, "topk_group"):
            scores = logits.sigmoid() + router.e_score_correction_bias
            groups = 4 * scores.unflatten(-1, (router.num_group, -1))  # A sigmoid's slope is 1/4.
            sums = groups.topk(2).values.sum(-1, keepdim=True)
            note_gap(sums[..., 0], router.topk_group)
            is_shut = sums < sums.topk(router.topk_group, dim=-2).values[..., -1:, :]
            logits = groups.masked_fill(is_shut, -math.inf).flatten(-2)
        return note_gap(logits, router.top_k)

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(note)
    return margins


def write_golden(config: dict[str, Any], sizes: Sizes, folder: Path, seed: int = 0) -> None:
    torch.manual_seed(seed)
    model = random_model({"vocab_size": sizes.vocab, "bos_token_id": 0, "eos_token_id": 1} | config)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    margins = watch_margins(model)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(
        [
            {"params": [w], "weight_decay": WEIGHT_DECAY * (w.ndim > 1 and "bias" not in name)}
            for name, w in model.named_parameters()
        ],
        lr=LEARNING_RATE,
        betas=BETAS,
        eps=EPSILON,
    )
    ids = torch.randint(sizes.vocab, (STEPS, SAMPLES, sizes.length + 1))
    losses: list[float] = []
    norms: list[float] = []
    max_norm = 0.0
    for step, batch in enumerate(ids):
        logits = model(batch[:, :-1]).logits.flatten(0, 1)
        loss: Any = torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            gradients = [w.grad for w in weights]
            save_file({"logits": logits.detach()}, folder / "logits.safetensors")
            save_like_weights(model, gradients, folder / "gradients.safetensors")
            # Close to a usual norm, so that some steps are clipped and some are not.
            max_norm = round(0.9 * torch.nn.utils.get_total_norm(gradients).item(), 3)
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, max_norm).item())
        optimizer.step()
        if min(margins) < LEAST_MARGIN:
            return write_golden(config, sizes, folder, seed + 1)
    save_like_weights(model, weights, folder / "final.safetensors")

    run = {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "betas": BETAS,
        "epsilon": EPSILON,
        "max_norm": max_norm,
        "losses": losses,
        "grad_norms": norms,
        "samples_per_step": SAMPLES,
        "samples": ids.flatten(0, 1).tolist(),
    }
    (folder / "run.json").write_text(json.dumps(run, separators=(",", ":")) + "\n")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    committed = Path(__file__).resolve().parent.parent / "tests/goldens"
    parser.add_argument("folder", nargs="?", type=Path, default=committed)
    parser.add_argument("--sizes", choices=SIZES, default="small")
    arguments = parser.parse_args()
    logging: Any = transformers.logging
    logging.disable_progress_bar()
    sizes = SIZES[arguments.sizes]
    for name, config in variants(sizes).items():
        write_golden(config, sizes, arguments.folder / name)


if __name__ == "__main__":
    main()
