// The keys of a DeepSpeed config. A dot separates the levels of nested keys.
#include "config/dialects/known.h"

namespace megalith {
namespace {

using enum Handling;

constexpr KnownSetting kDeepSpeedKeys[] = {
    {kHonoured, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps",
     "the first is the product of the others and the data ranks; any two give the third"},
    {kHonoured, "fp16.enabled bf16.enabled bfloat16.enabled", "the precision"},
    {kHonoured,
     "fp16.loss_scale fp16.initial_scale_power fp16.loss_scale_window fp16.hysteresis "
     "fp16.consecutive_hysteresis fp16.min_loss_scale",
     "the loss scale, by DeepSpeed's rules"},
    {kHonoured, "gradient_clipping", "--clip-grad; without it, 1"},
    {kHonoured, "optimizer.params.max_grad_norm max_grad_norm", "it must repeat gradient_clipping"},
    {kHonoured, "zero_optimization zero_optimization.stage", "--zero-stage"},
    {kHonoured,
     "zero_optimization.offload_optimizer.device zero_optimization.cpu_offload "
     "zero_optimization.offload_param.device zero_optimization.cpu_offload_param "
     "zero_optimization.cpu_offload_params",
     "--offload-optimizer and --offload-param, for the device cpu; nvme is refused"},
    {kHonoured,
     "optimizer.type optimizer.params.lr optimizer.params.betas optimizer.params.eps "
     "optimizer.params.weight_decay optimizer.params.adam_w_mode",
     "AdamW, also by the name Adam, which decays gains and biases too; 1-bit Adam, Lamb, Lion and "
     "the others are refused"},
    {kHonoured,
     "scheduler.type scheduler.params.warmup_min_lr scheduler.params.warmup_max_lr "
     "scheduler.params.warmup_num_steps scheduler.params.warmup_type "
     "scheduler.params.total_num_steps scheduler.params.warmup_min_ratio "
     "scheduler.params.cos_min_ratio",
     "WarmupLR, WarmupDecayLR and WarmupCosineLR, by DeepSpeed's formulae"},

    {kNoEffect,
     "zero_optimization.contiguous_gradients zero_optimization.reduce_scatter "
     "zero_optimization.reduce_bucket_size zero_optimization.allgather_partitions "
     "zero_optimization.allgather_bucket_size zero_optimization.overlap_comm "
     "zero_optimization.sub_group_size zero_optimization.round_robin_gradients "
     "zero_optimization.use_multi_rank_bucket_allreduce zero_optimization.stage3_* "
     "zero_optimization.prefetch_bucket_size zero_optimization.param_persistence_threshold "
     "zero_optimization.model_persistence_threshold zero_optimization.max_live_parameters "
     "zero_optimization.max_reuse_distance zero_optimization.gather_16bit_weights_on_model_save "
     "zero_optimization.offload_optimizer.* zero_optimization.offload_param.* "
     "zero_optimization.cpu_offload_use_pin_memory zero_optimization.load_from_fp32_weights "
     "zero_optimization.elastic_checkpoint zero_optimization.legacy_stage1 "
     "zero_optimization.ignore_unused_parameters zero_optimization.memory_efficient_linear "
     "zero_optimization.zero_hpz_partition_size zero_optimization.mics_* "
     "zero_optimization.enable_sanity_checks zero_optimization.parameter_alignment "
     "zero_optimization.compute_grad_norm zero_optimization.allgather_sequential "
     "zero_optimization.module_granularity_threshold "
     "zero_optimization.use_all_reduce_for_fetch_params zero_optimization.adaptive_prefetch_* "
     "zero_optimization.pipeline_loading_checkpoint zero_optimization.override_module_apply "
     "zero_optimization.log_trace_cache_warnings zero_optimization.leaf_module.* "
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer aio.* activation_checkpointing.* "
     "hybrid_engine.* pipeline.* checkpoint.* nebula.* compile.* graph_harvesting "
     "use_data_before_expert_parallel_ sparse_gradients disable_allgather disable_python_gc "
     "zero_optimization.retain_gpu_grad_partition_until_step "
     "zero_optimization.save_muon_momentum_buffer_in_memory",
     "it tunes speed, memory or saving, which Megalith plans itself"},
    {kNoEffect,
     "prescale_gradients gradient_predivide_factor communication_data_type fp32_allreduce "
     "seq_parallel_communication_data_type data_types.* fp16.auto_cast "
     "fp16.fp16_master_weights_and_grads fp16.fp16 fp16.opt_level bf16.* bfloat16.* "
     "optimizer.legacy_fusion optimizer.params.torch_adam optimizer.params.fused "
     "optimizer.params.fp32_optimizer_states",
     "it changes only rounding; sums, gradients and the optimizer's state are fp32"},
    {kNoEffect,
     "steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler.* "
     "comms_logger.* tensorboard.* wandb.* comet.* csv_monitor.* timers.* autotuning.* log_level",
     "the log line, --metrics-file, --tensorboard-dir and --profile are all that is written"},
    {kNoEffect,
     "curriculum_learning.* data_efficiency.* progressive_layer_drop.* amp.* elasticity.* "
     "eigenvalue.* torch_autocast.* dataloader_drop_last vocabulary_size",
     "it tunes something that is not in use"},

    {kNoEffect, "expert_parallel.*", "ZeRO divides the experts, with the same maths"},
    {kRefused, "curriculum_learning.enabled data_efficiency.enabled progressive_layer_drop.enabled",
     "curricula and dropping layers"},
    {kRefused, "amp.enabled torch_autocast.enabled", "Apex's AMP or autocast; enable fp16 or bf16"},
    {kRefused, "fp16 bf16 bfloat16",
     "a precision that is no block; write it as {\"enabled\": true}"},
    {kRefused, "scheduler.params.last_batch_iteration=-1",
     "starting in the middle of a schedule; resume with --load"},
    {kRefused, "elasticity.enabled", "elastic batch sizes"},
    {kRefused,
     "optimizer.params.freeze_step optimizer.params.cuda_aware optimizer.params.comm_backend_name "
     "optimizer.params.var_*",
     "1-bit Adam and its kin; use AdamW"},
    {kRefused, "scheduler.params.cycle_* scheduler.params.decay_* scheduler.params.lr_range_test_*",
     "OneCycle and LRRangeTest; use WarmupLR, WarmupDecayLR or WarmupCosineLR"},
    {kRefused, "sparse_attention.*", "sparse attention"},
    {kRefused,
     "compression_training.* quantize_training.* weight_quantization.* eigenvalue.enabled",
     "compression and quantisation"},
    {kRefused,
     "zero_optimization.zero_quantized_weights zero_optimization.zero_quantized_gradients "
     "zero_optimization.zero_quantized_nontrainable_weights zero_optimization.zeropp_loco_param.* "
     "zero_optimization.zenflow.* zero_optimization.reflow.*",
     "quantised or delayed communication"},
    {kRefused, "tensor_parallel.* sequence_parallel_size=1",
     "DeepSpeed's own model parallelism; use --tensor-model-parallel-size"},
    {kRefused, "gradient_allreduce_op=mean", "summing gradients over the ranks"},
    {kRefused, "managed_gradient_accumulation=true", "accumulation that a script controls"},
    {kRefused, "optimizer.params.bias_correction=true optimizer.params.amsgrad",
     "that form of Adam"},
};

}  // namespace

std::span<const KnownSetting> deepspeed_keys() { return kDeepSpeedKeys; }

}  // namespace megalith
