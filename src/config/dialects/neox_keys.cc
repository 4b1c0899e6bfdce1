// The keys of GPT-NeoX's files, with underscores.
#include "config/dialects/known.h"

namespace megalith {
namespace {

using enum Handling;

constexpr KnownSetting kNeoxKeys[] = {
    {kFlag, "num_layers", "--num-layers"},
    {kFlag, "hidden_size", "--hidden-size"},
    {kFlag, "num_attention_heads", "--num-attention-heads"},
    {kFlag, "num_kv_heads", "--num-query-groups"},
    {kFlag, "seq_length", "--seq-length"},
    {kFlag, "max_position_embeddings", "--max-position-embeddings"},
    {kFlag, "padded_vocab_size", "--vocab-size"},
    {kFlag, "no_weight_tying", "--untie-embeddings-and-output-weights"},
    {kFlag, "gpt_j_residual", "--parallel-residual"},
    {kFlag, "hidden_dropout", "--hidden-dropout"},
    {kFlag, "attention_dropout", "--attention-dropout"},
    {kFlag, "init_method", "--init-method"},
    {kFlag, "output_layer_init_method", "--output-layer-init-method"},
    {kFlag, "init_method_std", "--init-method-std"},
    {kFlag, "model_parallel_size", "--tensor-model-parallel-size"},
    {kFlag, "sequence_parallel", "--sequence-parallel"},
    {kFlag, "checkpoint_activations", "--checkpoint-activations"},
    {kFlag, "train_iters", "--train-iters"},
    {kFlag, "train_epochs", "--epochs"},
    {kFlag, "lr_decay_iters", "--lr-decay-iters"},
    {kFlag, "lr_decay_style", "--lr-decay-style"},
    {kFlag, "min_lr", "--min-lr"},
    {kFlag, "decay_lr_to", "--min-lr-ratio"},
    {kFlag, "warmup", "--lr-warmup-fraction"},
    {kFlag, "warmup_iters", "--lr-warmup-iters"},
    {kFlag, "weight_decay", "--weight-decay"},
    {kFlag, "z_loss", "--z-loss"},
    {kFlag, "seed", "--seed"},
    {kFlag, "data_path", "--data-path"},
    {kFlag, "eod_mask_loss", "--eod-mask-loss"},
    {kFlag, "load", "--load"},
    {kFlag, "no_load_optim", "--no-load-optim"},
    {kFlag, "no_save_optim", "--no-save-optim"},
    {kFlag, "save", "--save"},
    {kFlag, "save_interval", "--save-interval"},
    {kFlag, "keep_last_n_checkpoints", "--keep-last"},
    {kFlag, "exit_interval", "--exit-interval"},
    {kFlag, "eval_iters", "--eval-iters"},
    {kFlag, "eval_interval", "--eval-interval"},
    {kFlag, "log_interval", "--log-interval"},
    {kFlag, "tensorboard_dir", "--tensorboard-dir"},
    {kFlag, "master_addr", "--master-addr"},
    {kFlag, "master_port", "--master-port"},

    {kHonoured, "norm layernorm_epsilon rms_norm_epsilon",
     "layernorm or rmsnorm, also with te_ before them"},
    {kHonoured, "pos_emb rotary_pct rotary_emb_base", "learned, rotary or none"},
    {kHonoured, "activation bias_gelu_fusion",
     "gelu, in its tanh form if it is fused and else its erf form, or swiglu"},
    {kHonoured, "intermediate_size expansion_factor mlp_multiple_of",
     "the MLP's width; a gated branch has a third of the size, rounded up to the multiple"},
    {kHonoured, "use_bias_in_attn_linear use_bias_in_mlp", "the biases"},
    {kHonoured, "attention_config attention_type sliding_window_width",
     "global, or flash with an optional window; Mamba, RWKV, gMLP and sparse attention are "
     "refused"},
    {kHonoured, "precision fp16.type", "the precision"},
    {kHonoured, "pipe_parallel_size", "--pipeline-model-parallel-size; 0 is 1"},
    {kHonoured, "lr lr_decay_fraction",
     "--lr, unless the optimizer's block has one; --lr-decay-iters"},
    {kHonoured, "checkpoint_factor checkpoint_scale extra_save_iters",
     "--save-interval and --save-iters"},
    {kHonoured,
     "split train_data_paths valid_data_paths test_data_paths train_data_weights "
     "valid_data_weights test_data_weights",
     "the data, split and ordered as GPT-NeoX does it"},
    {kHonoured, "tokenizer_type vocab_file merge_file", "the tokenizer"},
    {kHonoured, "num_gpus num_nodes", "--nproc-per-node and --nnodes; -1 is all"},
    {kHonoured, "mlp_type", "llama is the older way to ask for SwiGLU without biases"},
    {kHonoured, "finetune", "--finetune, if there is something to load"},
    {kHonoured, "hostfile distributed_backend",
     "--hostfile, if it exists; --distributed-backend gloo"},

    {kNoEffect,
     "scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_dropout_fusion "
     "rope_fusion layernorm_fusion rmsnorm_fusion use_flashattn_swiglu te_columnparallel "
     "te_rowparallel te_layernorm_mlp te_mha rotary_save_freqs_buffer onnx_safe",
     "the kernels are built in"},
    {kNoEffect,
     "fp16_lm_cross_entropy apply_query_key_layer_scaling attention_softmax_in_fp32 params_dtype",
     "it changes only rounding; sums, gradients and the optimizer's state are fp32"},
    {kNoEffect,
     "checkpoint_num_layers deepspeed_activation_checkpointing contiguous_checkpointing "
     "checkpoint_in_cpu synchronize_each_layer partition_activations profile_backward "
     "use_cpu_initialization lazy_mpu_init output_layer_parallelism pipe_partition_method "
     "is_pipe_parallel zero_stage zero_reduce_scatter zero_contiguous_gradients "
     "zero_reduce_bucket_size zero_allgather_bucket_size",
     "it tunes speed or memory, which Megalith plans itself"},
    {kNoEffect, "make_vocab_size_divisible_by",
     "the vocabulary is padded with rows that take no part"},
    {kNoEffect,
     "gas clip_grad use_bias_in_norms batch_size optimizer_type loss_scale loss_scale_window "
     "min_scale hysteresis dynamic_loss_scale short_seq_prob",
     "GPT-NeoX itself overwrites it or never reads it"},
    {kNoEffect, "data_impl mmap_warmup num_workers use_shared_fs weighted_sampler_alpha",
     "data is mapped and indexed in the process"},
    {kNoEffect,
     "override_lr_scheduler no_load_rng no_save_rng checkpoint_validation_with_forward_pass",
     "the given settings always apply, and checkpoints have checksums and need no generator's "
     "state"},
    {kNoEffect,
     "launcher deepspeed deepspeed_slurm deepspeed_mpi deepscale no_ssh_check force_multi "
     "detect_nvlink_pairs comment account global_num_gpus world_size rank local_rank user_script "
     "adlr_autoresume adlr_autoresume_interval",
     "the launcher is told by its variables"},
    {kNoEffect,
     "log_dir use_wandb wandb_* use_comet comet_* git_hash log_grad_pct_zeros log_param_norm "
     "log_grad_norm log_optimizer_states log_gradient_noise_scale gradient_noise_scale_* "
     "char_level_ppl memory_profiling memory_profiling_path profile profile_step_start "
     "profile_step_stop peak_theoretical_tflops config_files s3_chunk_size",
     "the log line, --metrics-file, --tensorboard-dir and --profile are all that is written"},
    {kNoEffect,
     "text_gen_type temperature top_p top_k return_logits maximum_tokens prompt_end "
     "sample_input_file sample_output_file num_samples recompute eval_results_prefix eval_tasks",
     "it is for generation or evaluation"},
    {kNoEffect,
     "moe_* expert_interval use_tutel enable_expert_tensor_parallelism create_moe_param_group "
     "mamba_* gmlp_attn_dim rpe_* soft_prompt_tuning.* rwkv_fla load_universal allow_chopped "
     "scalenorm_epsilon sparsity_config.* mup_* "
     "coord_check save_base_shapes base_shapes_file dpo_* kto_*",
     "it tunes something that is not in use"},
    {kNoEffect, "te_fp8_*", "--fp8-format hybrid turns FP8 on, and the flags beside it tune it"},

    {kRefused, "moe_num_experts=1 num_experts=1", "mixture of experts"},
    {kRefused, "train_impl=normal dataset_impl=gpt2",
     "objectives other than next-token prediction"},
    {kRefused, "opt_pos_emb_offset", "an offset in the positions"},
    {kRefused, "serve_model_weights", "serving weights"},
    {kRefused, "use_mup", "muP"},
    {kRefused, "soft_prompt_tuning.enabled", "soft prompts"},
    {kRefused, "num_unique_layers param_sharing_style=grouped", "sharing weights between layers"},
    {kRefused, "gpt_j_tied", "one norm for both branches of a block"},
    {kRefused, "use_qk_layernorm", "LayerNorm on queries and keys"},
    {kRefused, "dim_att head_size ffn_dim", "RWKV"},
    {kRefused, "te_fp8_mha", "attention in FP8; leave it out, and add --fp8-format hybrid"},
    {kRefused, "use_bnb_optimizer", "8-bit optimizers"},
    {kRefused, "scheduler.*", "a DeepSpeed scheduler under GPT-NeoX; use lr_decay_style"},
    {kRefused, "pack_impl=packed", "that packing of documents"},
    {kRefused, "weight_by_num_documents", "weights from document counts; give train_data_weights"},
    {kRefused,
     "train_label_data_paths valid_label_data_paths test_label_data_paths label_data_paths pos_* "
     "neg_* train_reward_data_paths valid_reward_data_paths test_reward_data_paths",
     "separate files of labels or preferences"},
    {kRefused, "use_checkpoint_lr_scheduler", "a schedule from their checkpoint"},
    {kRefused, "iteration", "choosing a step by key; give load that step's folder"},
    {kRefused, "s3_path", "uploads"},
    {kRefused, "include exclude", "choosing GPUs by key; set CUDA_VISIBLE_DEVICES"},
};

}  // namespace

std::span<const KnownSetting> neox_keys() { return kNeoxKeys; }

}  // namespace megalith
