"""A small config.json for each family whose layers are not Llama's.

Four tensor ranks can divide each of them, and then hold copies of its two key and value heads.
"""

SLIDING, FULL = "sliding_attention", "full_attention"
VOCAB = 261  # Enough for the bytes tokenizer.

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 256,
}
WINDOWED = COMMON | {"sliding_window": 7, "layer_types": [SLIDING, FULL]}
GEMMA = WINDOWED | {"head_dim": 10, "final_logit_softcapping": 5.0}
GEMMA4 = GEMMA | {"model_type": "gemma4_text", "global_head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 12}

FAMILIES = {
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 0.5},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 7,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 50.0,
    },
    "gemma4": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "gemma4_small": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCAB,
    },
    "phi3": COMMON
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.7,
        "original_max_position_embeddings": 12,
        "rope_scaling": {"type": "su", "short_factor": [1.0, 1.5], "long_factor": [3.0, 9.0]},
    },
    "smollm3": COMMON | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "granite": COMMON
    | {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.25,
        "logits_scaling": 0.5,
    },
    "olmo2": COMMON | {"model_type": "olmo2", "attention_bias": True},
    "olmo3": WINDOWED | {"model_type": "olmo3", "rope_scaling": YARN},
    "ministral3": COMMON
    | {
        "model_type": "ministral3",
        "head_dim": 10,
        "rope_parameters": YARN | {"rope_theta": 100.0, "llama_4_scaling_beta": 0.3},
    },
    "qwen3_5": COMMON
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "full_attention_interval": 2,
        # The rule's first outputs are tiny, and a norm magnifies their rounding.
        "rms_norm_eps": 0.03,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 5,
        "linear_value_head_dim": 3,
    },
}

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
MIXTURES = {
    "mixtral": COMMON | EXPERTS | {"model_type": "mixtral"},
    "qwen3_moe": COMMON | QWEN_EXPERTS | {"model_type": "qwen3_moe", "decoder_sparse_step": 2},
    "qwen3_5_moe": FAMILIES["qwen3_5"]
    | QWEN_EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 20},
    "granite_moe": FAMILIES["granite"] | EXPERTS | {"model_type": "granitemoe"},
    "gemma4_moe": FAMILIES["gemma4"]
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
    "gpt_oss": WINDOWED | EXPERTS | {"model_type": "gpt_oss", "head_dim": 10, "swiglu_limit": 1.0},
    "deepseek_v3": COMMON
    | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "q_lora_rank": 10,
        "kv_lora_rank": 9,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 12,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
FAMILIES |= MIXTURES
