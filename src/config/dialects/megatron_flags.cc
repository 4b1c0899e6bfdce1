// The flags of Megatron-LM and Megatron-DeepSpeed that `train` has no variable for.
#include "config/dialects/known.h"

namespace megalith {
namespace {

using enum Handling;

constexpr KnownSetting kFlags[] = {
    {kNoEffect,
     "--use-flash-attn --use-flash-attn-v1 --use-flash-attn-v2 --use-flash-attn-triton "
     "--use-flash-attn-builder --no-masked-softmax-fusion --no-bias-dropout-fusion "
     "--no-bias-swiglu-fusion --no-rope-fusion --no-gradient-accumulation-fusion "
     "--no-persist-layer-norm --cross-entropy-loss-fusion --cross-entropy-fusion-impl= "
     "--disable-mem-efficient-ln --use-fused-weighted-squared-relu --transformer-impl= "
     "--use-mcore-models --use-legacy-models --disable-jit-fuser --ds_fused_adam "
     "--delay-wgrad-compute "
     "--use-dataset-only= --enable-cuda-graph --external-cuda-graph --cuda-graph-impl= "
     "--cuda-graph-scope=+ --cuda-graph-warmup-steps= --te-rng-tracker --use-te-activation-func "
     "--fused-single-qkv-rope --enable-experimental --enable-zbh1-pipeline "
     "--enable-zbh1-exact-semantics",
     "the kernels are built in"},
    {kNoEffect,
     "--attention-softmax-in-fp32 --accumulate-allreduce-grads-in-fp32 --grad-reduce-in-bf16 "
     "--no-query-key-layer-scaling --apply-query-key-layer-scaling --fp16-lm-cross-entropy "
     "--fp32-residual-connection --disable-bf16-reduced-precision-matmul "
     "--use-precision-aware-optimizer --main-grads-dtype= --main-params-dtype= --exp-avg-dtype= "
     "--exp-avg-sq-dtype= --apply-layernorm-1p --embedding-weights-in-fp32 "
     "--no-gradient-reduce-div-fusion --ddp-reduce-scatter-with-fp32-accumulation",
     "it changes only rounding; sums, gradients and the optimizer's state are fp32"},
    {kNoEffect,
     "--overlap-grad-reduce --overlap-param-gather --overlap-param-gather-with-optimizer-step "
     "--overlap-moe-expert-parallel-comm --no-overlap-p2p-communication "
     "--overlap-p2p-communication "
     "--overlap-p2p-communication-warmup-flush --no-align-grad-reduce --no-align-param-gather "
     "--no-delay-grad-reduce --delay-param-gather --defer-embedding-wgrad-compute "
     "--wgrad-deferral-limit= --ddp-bucket-size= --ddp-num-buckets= --ddp-average-in-collective "
     "--ddp-pad-buckets-for-high-nccl-busbw --DDP-impl= --use-contiguous-buffers-in-ddp "
     "--no-contiguous-buffers-in-local-ddp --no-scatter-gather-tensors-in-pipeline "
     "--use-ring-exchange-p2p --no-async-tensor-model-parallel-allreduce --tp-comm-overlap-cfg= "
     "--tp-comm-bootstrap-backend= --tp-comm-overlap-rs-dgrad --disable-tp-comm-overlap-ag "
     "--disable-tp-comm-overlap-rs --disable-tp-comm-bulk-dgrad --disable-tp-comm-bulk-wgrad "
     "--disable-tp-comm-split-ag --disable-tp-comm-split-rs --nccl-communicator-config-path= "
     "--use-tp-pp-dp-mapping --disable-gloo-process-groups --use-sharp --sharp-enabled-group= "
     "--train-sync-interval= --pipeline-model-parallel-comm-backend= "
     "--disable-symmetric-registration --use-nccl-ub "
     "--high-priority-stream-groups=+ --microbatch-group-size-per-virtual-pipeline-stage= "
     "--num-distributed-optimizer-instances= --no-pipeline-parallel "
     "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split "
     "--standalone-embedding-stage --lazy-mpu-init= --deepspeed_mpi --force-ds-sequence-parallel",
     "communication is scheduled and overlapped by Megalith itself"},
    {kNoEffect,
     "--recompute-activations --recompute-modules=+ --distribute-saved-activations "
     "--distribute-checkpointed-activations --checkpoint-num-layers= "
     "--deepspeed-activation-checkpointing --partition-activations --contigious-checkpointing "
     "--checkpoint-in-cpu --synchronize-each-layer --profile-backward --empty-unused-memory-level= "
     "--use-cpu-initialization --init-model-with-meta-device --no-initialization --manual-gc "
     "--manual-gc-interval= --no-manual-gc-eval --zero-reduce-scatter --zero-contigious-gradients "
     "--zero-reduce-bucket-size= --zero-allgather-bucket-size= --remote-device= --use-pin-memory "
     "--cpu-optimizer --cpu_torch_adam --scattered-embeddings --split-transformers "
     "--memory-centric-tiled-linear --tile-factor= --optimizer-offload-fraction= "
     "--use-torch-optimizer-for-cpu-offload --overlap-cpu-optimizer-d2h-h2d --no-pin-cpu-grads "
     "--no-pin-cpu-params --cpu-offloading-num-layers= --no-clone-scatter-output-in-embedding",
     "memory is planned and taken once; `plan` shows it"},
    {kNoEffect, "--make-vocab-size-divisible-by= --padded-vocab-size=",
     "the vocabulary is padded with rows that take no part"},
    {kNoEffect, "--decrease-batch-size-if-needed",
     "a batch that the ranks cannot share is refused, and any other stays as it is"},
    {kNoEffect, "--calculate-per-token-loss",
     "the loss is always a mean over the global batch's tokens"},
    {kNoEffect, "--data-parallel-random-init --no-load-rng --no-save-rng",
     "random numbers follow from the seed, the step and the place"},
    {kNoEffect,
     "--num-workers= --data-impl= --mmap-warmup --no-mmap-bin-files --num-dataset-builder-threads= "
     "--no-create-attention-mask-in-dataloader --no-data-sharding --s3-cache-path= "
     "--object-storage-cache-path= --mid-level-dataset-surplus= --repeated-dataloader "
     "--dataloader-fast-cache-load --dataloader-defer-npy-index-mmap --trust-remote-code "
     "--legacy-tokenizer --return-data-index",
     "data is mapped and indexed in the process"},
    {kNoEffect,
     "--ckpt-format= --use-dist-ckpt --dist-ckpt-format= --auto-detect-ckpt-format "
     "--ckpt-fully-parallel-save --no-ckpt-fully-parallel-save --ckpt-fully-parallel-load "
     "--ckpt-assume-constant-structure --dist-ckpt-strictness= --dist-ckpt-save-pre-mcore-014 "
     "--dist-ckpt-optim-fully-reshardable --use-persistent-ckpt-worker "
     "--universal-checkpoint --use-checkpoint-args --use-mp-args-from-checkpoint-args "
     "--no-use-tokenizer-model-from-checkpoint-args --load-main-params-from-ckpt "
     "--non-persistent-save-interval= --non-persistent-ckpt-type= "
     "--non-persistent-global-ckpt-dir= "
     "--non-persistent-local-ckpt-dir= --save-retain-interval= --non-persistent-local-ckpt-algo= "
     "--distrib-optim-fully-reshardable-mem-efficient",
     "checkpoints are Hugging Face folders, and --load tells any format by itself"},
    {kNoEffect,
     "--override-opt_param-scheduler --override-opt-param-scheduler --override-lr-scheduler",
     "the flags that are given always apply"},
    {kNoEffect,
     "--exit-signal-handler --exit-signal= --adlr-autoresume --adlr-autoresume-interval= "
     "--no-check-for-nan-in-loss-and-grad --check-for-spiky-loss --check-for-large-grads "
     "--check-weight-hash-across-dp-replicas-interval= --rerun-mode= --error-injection-rate= "
     "--enable-ft-package --calc-ft-timeouts --log-straggler --disable-straggler-on-startup "
     "--straggler-ctrlr-port= --straggler-minmax-count= --distributed-timeout-seconds-after-init=",
     "a signal always saves, a loss that is not finite always stops, and ranks are always watched"},
    {kNoEffect,
     "--log-params-norm --log-num-zeros-in-grad --log-throughput --log-progress --log-energy "
     "--timing-log-level= --timing-log-option= --no-barrier-with-level-1-timing --logging-level= "
     "--tensorboard-log-interval= --tensorboard-queue-size= --log-timers-to-tensorboard "
     "--log-batch-size-to-tensorboard --log-validation-ppl-to-tensorboard "
     "--log-memory-to-tensorboard --log-world-size-to-tensorboard "
     "--log-optimizer-states-to-tensorboard --no-log-learnig-rate-to-tensorboard "
     "--no-log-loss-scale-to-tensorboard --log-memory-interval= --log-device-memory-used "
     "--wandb-project= --wandb-entity= --wandb-exp-name= --wandb-save-dir= --no-one-logger "
     "--enable-one-logger --one-logger-project= --one-logger-run-name= --one-logger-async "
     "--app-tag-run-name= --app-tag-run-version= --config-logger-dir= --record-memory-history "
     "--memory-snapshot-path= --profile-ranks=+ --use-pytorch-profiler --profile-steps= "
     "--test-mode --wandb-* --comet-* --mlflow-* --one-logger-* --app-tag-* --straggler-* "
     "--log-max-attention-logit --log-learning-rate-to-tensorboard "
     "--log-loss-scale-to-tensorboard",
     "the log line, --metrics-file, --tensorboard-dir and --profile are all that is written"},
    {kNoEffect,
     "--moe-loss-coeff= --moe-train-capacity-factor= --moe-eval-capacity-factor= "
     "--moe-min-capacity= --disable-moe-token-dropping --disable-moe-top2-2nd-expert-sampling "
     "--expert-interval= --topk= --mlp-type= --use-tutel --create-moe-param-group "
     "--enable-expert-tensor-parallelism --sgd-momentum= --mask-prob= --short-seq-prob= "
     "--tiktoken-pattern= --tiktoken-num-special-tokens= --tiktoken-special-tokens=+ "
     "--tokenizer-metadata= --moe-* --mamba-* --muon-* --fp4-* "
     "--mtp-* "
     "--kd-* --bert-* --retro-* --ict-* --vision-* --sft-* "
     "--ds-sequence-parallel-fpdt-* --inference-* --max-tokens-to-oom=",
     "it tunes something that is not in use"},
    {kNoEffect, "--cp-comm-type=+ --hierarchical-context-parallel-sizes=+",
     "context ranks always exchange heads, as with a2a"},
    {kNoEffect,
     "--fp8-interval= --tp-only-amax-red --fp8-quantizer-factory= --fp8-dot-product-attention "
     "--fp8-multi-head-attention",
     "FP8's scales are updated in every step and over all ranks, and attention stays in bf16"},

    {kRefused, "--num-experts-switch", "Switch layers; use --num-experts"},
    {kRefused, "--hybrid-* --is-hybrid-model", "Mamba and hybrid models"},
    {kRefused, "--fp4-format", "FP4; use --fp8-format hybrid, or --bf16 alone"},
    {kRefused, "--ds-sequence-parallel-fpdt",
     "chunked attention; use --context-parallel-size alone"},
    {kRefused,
     "--use-torch-fsdp2 --use-custom-fsdp --use-megatron-fsdp "
     "--data-parallel-sharding-strategy=no_shard",
     "FSDP by that name; use --zero-stage 3"},
    {kRefused, "--optimizer=adam|adamw", "optimizers other than AdamW"},
    {kRefused, "--squared-relu --quick-geglu --onnx-safe", "that activation; use GELU or --swiglu"},
    {kRefused, "--apply-residual-connection-post-layernorm", "residuals from the norm's output"},
    {kRefused,
     "--rotary-interleaved --mrope-section --no-rope-freq "
     "--use-alibi-position-embeddings",
     "that kind of positions"},
    {kRefused,
     "--qk-l2-norm --mtp-num-layers=0 "
     "--softmax-type=vanilla --window-attn-skip-freq --attention-output-gate",
     "that kind of attention or head"},
    {kRefused, "--init-method-xavier-uniform --embedding-init-method-std",
     "that initialisation; see --init-method"},
    {kRefused, "--dataloader-type=single --train-data-exact-num-epochs --shuffle-sample-in-corpus",
     "that order of samples"},
    {kRefused, "--vocab-extra-ids=0", "extra tokens; raise --vocab-size"},
    {kRefused, "--data-args-path --per-split-data-args-path",
     "data paths in a file; give them to --data-path, as in $(cat FILE)"},
    {kRefused, "--step-batch-size-schedule", "that batch schedule; use --rampup-batch-size"},
    {kRefused, "--iterations-to-skip --reset-iteration",
     "skipping or renumbering steps; see --finetune"},
    {kRefused,
     "--use-checkpoint-opt_param-scheduler --use-checkpoint-opt-param-scheduler "
     "--use-checkpoint-lr-scheduler --no-load-lr-state",
     "that switch; our checkpoints supply every learning-rate flag that is left out, and theirs "
     "need the "
     "flags"},
    {kRefused, "--ckpt-step --load-tag", "choosing a step by flag; give --load that step's folder"},
    {kRefused, "--skip-train --inference --ds-inference",
     "evaluating under train; use `megalith eval`"},
    {kRefused, "--ckpt-convert-*", "converting under train; use `megalith convert`"},
    {kRefused, "--kill-switch-file", "a file that stops the run; send SIGTERM, which saves"},
    {kRefused, "--full-validation --multiple-validation-sets",
     "those kinds of validation; leave --eval-iters out, or use `megalith eval`"},
    {kRefused, "--pipeline-model-parallel-layout",
     "that way to lay out a pipeline; use --decoder-first-pipeline-num-layers and "
     "--decoder-last-pipeline-num-layers"},
    {kRefused, "--yaml-cfg --spec", "Megatron's own config files and layer specs; give the flags"},
    {kRefused,
     "--curriculum-learning* --data-efficiency* --random-ltd --compression-training --kd --mos "
     "--load-teacher --use-mup",
     "curricula, compression, distillation and muP"},
    {kRefused,
     "--decoder-seq-length --decoder-num-layers --retro-add-retriever --retro-project-dir "
     "--vision-pretraining",
     "models and objectives other than a GPT's"},
    {kRefused, "--sft", "Megatron's own prompt formats; see --chat-template"},
    {kRefused, "--batch-size", "this retired flag; use --micro-batch-size"},
    {kRefused, "--warmup", "this retired flag; use --lr-warmup-fraction"},
    {kRefused, "--model-parallel-size", "this retired flag; use --tensor-model-parallel-size"},
};

}  // namespace

std::span<const KnownSetting> megatron_flags() { return kFlags; }

}  // namespace megalith
