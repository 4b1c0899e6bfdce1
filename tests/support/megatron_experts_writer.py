"""Runs megatron-core's own mixtures of experts on the CPU at TP 2 x EP 2, and saves them.

    python megatron_experts_writer.py FOLDER

It leaves the same folders as megatron_core_writer.py.
"""

import argparse
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
from support import megatron_core_writer as dense

COMMON = {
    "num_layers": 2,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "ffn_hidden_size": 44,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "rotary_base": 500,
}
MODELS = {
    "mixtral": {"num_query_groups": 2, "num_moe_experts": 4, "moe_router_topk": 2},
    "deepseek_v3": {
        "num_layers": 3,
        "num_moe_experts": 12,
        "moe_layer_freq": [0, 1, 1],
        "moe_ffn_hidden_size": 12,
        "moe_shared_expert_intermediate_size": 24,
        "moe_router_topk": 4,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk_scaling_factor": 2.5,
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": 10,
        "kv_lora_rank": 8,
        "qk_head_dim": 6,
        "qk_pos_emb_head_dim": 4,
        "v_head_dim": 8,
        "rope_type": "yarn",
        "rotary_scaling_factor": 8.0,
        "original_max_position_embeddings": 12,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
LAYOUT = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2}


class Attention(torch.nn.Module):
    """Only Transformer Engine's takes the narrower values of latent attention, and needs a GPU."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = [each.permute(1, 2, 0, 3) for each in (query, key, value)]
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads, is_causal=True, scale=self.scale
        )
        return out.permute(2, 0, 1, 3).flatten(2)


def build(core, settings):
    is_latent = settings.get("multi_latent_attention", False)
    kind = (
        core.transformer.MLATransformerConfig if is_latent else core.transformer.TransformerConfig
    )
    config = kind(
        **{key: value for key, value in settings.items() if is_latent or key != "rotary_base"},
        **LAYOUT,
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
    )
    block = core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec(config, False, "RMSNorm")
    for layer in block.layer_specs if is_latent else []:
        layer.submodules.self_attention.submodules.core_attention = Attention
    return core.models.gpt.GPTModel(
        config,
        block,
        vocab_size=dense.VOCAB,
        max_sequence_length=96,
        parallel_output=False,
        position_embedding_type="rope",
        rotary_base=settings["rotary_base"],
    ).eval()


def randomise(model, rank):
    """Ranks 2 and 3 hold other experts than ranks 0 and 1, and copies of everything else."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            cut = getattr(tensor, "tensor_model_parallel", False)
            random.seed(f"{name} {rank if 'local_experts' in name else rank % 2 * cut}")
            tensor.normal_(std=0.3, generator=torch.Generator().manual_seed(random.getrandbits(40)))


@torch.no_grad()
def run_rank(core, root, rank):
    dense.join_ranks(core, root, rank)
    # It expects Transformer Engine to have defined these.
    core.transformer.moe.moe_utils.te_general_gemm = None
    core.transformer.multi_latent_attention.TELinear = Attention
    core.parallel_state.initialize_model_parallel(**LAYOUT)
    for name, own in MODELS.items():
        model = build(core, COMMON | own)
        randomise(model, rank)
        logits = dense.forward(model)[0]
        args = argparse.Namespace(
            **COMMON | own | LAYOUT,
            num_experts=own["num_moe_experts"],
            group_query_attention="num_query_groups" in own,
            swiglu=True,
            moe_router_bias_update_rate=1e-4,
            norm_epsilon=1e-6,
            position_embedding_type="rope",
            untie_embeddings_and_output_weights=True,
            max_position_embeddings=96,
            padded_vocab_size=dense.VOCAB,
            consumed_train_samples=dense.ITERATION * dense.BATCH,
            use_distributed_optimizer=False,
        )
        dense.save(core, [model], args, root / name, rank)
        if rank == 3:
            torch.save(logits, root / name / "logits.pt")
        dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    dense.run_on_ranks(run_rank, dense.import_megatron(), Path(sys.argv[1]).resolve())
