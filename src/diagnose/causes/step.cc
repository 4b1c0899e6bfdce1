// What goes wrong in a training step: the forward pass, the backward pass and the collectives.
#include "diagnose/causes/topics.h"

namespace megalith::causes {

// clang-format off
std::vector<Cause> step_causes() {
  return {
  {"collective-mismatch",
   "The ranks disagree on which collective comes next: they took different branches, or have "
   "different flags or numbers of batches.",
   "Give every rank the same flags and the same number of batches, and call no collective under "
   "`if rank == 0`. `TORCH_DISTRIBUTED_DEBUG=DETAIL` names the first call that differs.",
   {{R"(Detected mismatch between collectives|DDP expects same model across all ranks)"
     R"(|disagreement (?:on list \w+ )?between rank|op\.preamble\.length <= op\.nbytes)"
     R"(|Message truncated : received \d+ bytes)", kSecondary},
    {R"(collective operation timeout: WorkNCCL)", kSymptom, kLikely, {&kOtherCollectives}, {&kPipelineTimeout}}}},

  {"slow-rank-timeout",
   "One rank did long work alone, and the others gave up waiting for it.",
   "Build indices and tokenise beforehand, with one rank, or raise the deadline "
   "(`--distributed-timeout-minutes`; `ddp_timeout` in transformers).",
   {{R"(building (?:the )?indices on rank 0|Build and save the \w+ (?:\w+ )?indices)", kSecondary, !kLikely, {&kTimeout}, {}, &kPastIndexing},
    {R"(Running tokenizer on|Tokenizing\b|Generating \w+ split|\bMap(?: \(num_proc=\d+\))?: +\d+%)"
     R"(|Downloading shards|(?:Loading (?:checkpoint shards|weights)|Fetching \d+ files): +\d\d?%)", kSecondary, kLikely, {&kBarrierTimeout}, {}, &kPastIndexing}}},

  {"non-finite-loss",
   "The loss or the gradients became NaN or infinite: the range of fp16 or FP8, too high a learning rate, "
   "bad data or a faulty GPU.",
   "Use bf16, lower the learning rate or lengthen the warm-up, and resume from before the loss "
   "rose. If the same step fails on other nodes too, it is not the hardware.",
   {{R"([Ff]ound (?:NaN|Inf|nan) in|loss scale already at minimum|Minimum loss scale reached)"
     R"(|Unexpected result (?:nan|inf)|[Ll]oss (?:is|became) (?:NaN|nan|inf)|returned nan values)", kSecondary},
    // Where the scaler does not give up, every step is skipped and the job goes on.
    {R"(Attempted loss scale: 1(?:\.0)?, reducing to 1|Reducing dynamic loss scale from 1(?:\.0)? to 1)"
     R"(|reducing loss scale to (?:0\.0*\s*$|0\.00|[\d.]+e-))", kQuiet},
    {R"((?i)\bloss['"]?[:= ] ?(?:nan|inf)\b|'loss': 0\.0, 'grad_norm': nan)", kQuiet, !kLikely, {}, {}, &kFiniteLoss,
     R"((?i)\b(?:val\w*|eval|test) loss)"}}},

  {"token-out-of-range",
   "A token id, a position or a label lies beyond the table that it indexes.",
   "Use the model's own tokenizer, and after adding tokens call "
   "`model.resize_token_embeddings(len(tokenizer))`. Keep sequences within the model's positions, and "
   "labels below the vocabulary's size or at -100. On a CPU the traceback shows which it is.",
   {{R"(srcIndex < srcSelectDimSize|Assertion `(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes)", kSecondary},
    raised(R"(IndexError: (?:index out of range in self|Target -?\d+ is out of bounds))"),
    {R"(Assertion `.*index out of bounds"?` failed|gather kernel index out of bounds|device-side assert triggered)", kSecondary, kLikely, {}, {&kNanProbabilities}}}},

  {"unused-parameters",
   "Some parameters got no gradient in a step, and DistributedDataParallel waits for them all.",
   "`TORCH_DISTRIBUTED_DEBUG=DETAIL` names them. Freeze them, or pass `find_unused_parameters=True` "
   "(Lightning: `strategy=\"ddp_find_unused_parameters_true\"`).",
   {raised(R"(Expected to have finished reduction in the prior iteration|has parameters that were not used in producing)",
           !kLikely, {"static-graph-broken"})}},

  {"static-graph-broken",
   "DistributedDataParallel was told that every step is the same, and a step differed: it used other "
   "parameters, or accumulated gradients under `no_sync`.",
   "Turn `static_graph` off. If it was set for the sake of activation checkpointing, checkpoint with "
   "`use_reentrant=False`.",
   {raised(R"(training graph has changed in this iteration)"),
    raised(R"(expect_autograd_hooks_ INTERNAL ASSERT FAILED)", kLikely)}},

  {"parameter-ready-twice",
   "DistributedDataParallel got two gradients for one parameter in a step, usually from reentrant "
   "activation checkpointing.",
   "Checkpoint with `use_reentrant=False` (transformers: `gradient_checkpointing_kwargs`), and turn "
   "`find_unused_parameters` off.",
   {raised(R"(Expected to mark a variable ready only once|has been marked as ready twice)")}},

  {"no-gradient",
   "The loss depends on nothing that is trained: all is frozen, or the graph was cut.",
   "With LoRA and activation checkpointing, call `model.enable_input_require_grads()` or pass "
   "`use_reentrant=False`. Load an adapter with `is_trainable=True`, give a quantised model one, and "
   "look for `no_grad` or `detach` on the way to the loss.",
   {raised(R"(element \d+ of tensors does not require grad|optimizer got an empty parameter list)"
           R"(|not needed when a module doesn't have any parameter that requires|fine-tuning on purely quantized models)")}},

  {"graph-reused",
   "The backward pass needs a tensor that an earlier one freed, or that was changed in place.",
   "`torch.autograd.set_detect_anomaly(True)` shows the operation. Write it out of place, `detach()` "
   "what is carried between steps, and pass `broadcast_buffers=False` to DistributedDataParallel if "
   "a step has two forward passes.",
   {raised(R"(Trying to backward through the graph a second time|has been modified by an inplace operation)"
           R"(|leaf Variable that requires grad is being used in an in-place)")}},

  {"recompute-mismatch",
   "Activation checkpointing ran a layer again and got other tensors than the first time.",
   "Set `use_cache=False`, and keep the layer's branches and types the same in both passes. Under "
   "ZeRO-3 with frozen weights, pass `use_reentrant=True`.",
   {raised(R"(Recomputed values for the following tensors have different metadata)"
           R"(|A different number of tensors was saved during the original forward)")}},

  {"device-mismatch",
   "An operation was given tensors on different devices.",
   "Move the model and each batch to `cuda:LOCAL_RANK`, and make new tensors with `device=x.device`. "
   "Do not load with `device_map=\"auto\"` in a job of several ranks.",
   {raised(R"(Expected all tensors to be on the same device|Tensors must be CUDA and dense)"
           R"(|No backend type associated with device type cpu|module must have its parameters and buffers on device)")}},

  {"dtype-mismatch",
   "An operation was given tensors of different types, or of one that its kernel does not take.",
   "Load the model in the type that the job trains in, and run it under `torch.autocast`, or cast "
   "the inputs. FSDP needs one type in each unit, so cast adapters and norms too.",
   {raised(R"(expected scalar type \w+ but found|mat1 and mat2 (?:must|to) have the same dtype|Found dtype \w+ but expected)"
           R"(|FlashAttention only supports? fp16 and bf16|Must flatten tensors with uniform dtype)"
           R"(|FlatParameter`? requires uniform dtype|FSDP expects uniform \w+ (?:parameter )?dtype)"
           R"(|Input type \([\w:]+\) and bias type \([\w:]+\) should be the same)")}},

  {"fsdp-frozen-parameters",
   "FSDP joins a unit's parameters into one tensor, and some of them are frozen, as under LoRA.",
   "Pass `use_orig_params=True`, or wrap the trained layers as units of their own, as PEFT's "
   "`fsdp_auto_wrap_policy` does.",
   {raised(R"((?:Must flatten tensors with|FlatParameter`? requires) uniform `?requires_grad)")}},

  {"fp16-master-weights",
   "Mixed precision in fp16 needs the trained weights in fp32, and they were loaded in 16 bits.",
   "Load the model in fp32, or cast only the trained parameters to it. Or train in bf16, which needs "
   "no loss scaler.",
   {raised(R"(Attempting to unscale FP16 gradients|_amp_foreach_non_finite_check_and_unscale_\w*" not implemented for)")}},

  {"sharded-parameter-used",
   "A parameter was used while ZeRO-3 or FSDP held only this rank's shard of it.",
   "Call the wrapped model, and none of its parts. Around any other use put "
   "`deepspeed.zero.GatheredParameters` or `FSDP.summon_full_params`. A second model, such as a "
   "reference, needs its own wrapper. ZeRO-2 avoids the matter.",
   {raised(R"('weight' must be 2-D|AssertionError: \{'id': \d+, 'status': '(?:NOT_AVAILABLE|INFLIGHT)'|still have inflight params)"
           R"(|got mixed torch\.Tensor and DTensor)")}},
  };
}
// clang-format on

}  // namespace megalith::causes
