"""Runs megatron-core's own GPT on the CPU at TP 2 x PP 2, and saves it in both of its formats.

    python megatron_core_writer.py FOLDER

For each model it leaves FOLDER/NAME/{torch,torch_dist}/ and the sharded model's logits on TOKENS.
"""

import argparse
import contextlib
import multiprocessing
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

TOKENS = list(b"The ferry left at six, an hour early.")
VOCAB, ITERATION, BATCH, RANKS = 264, 6, 4, 4
SHAPE = {"hidden_size": 24, "num_attention_heads": 4, "ffn_hidden_size": 44}
MODELS = {
    "gpt": {
        **SHAPE,
        "num_layers": 4,
        "normalization": "LayerNorm",
        "add_bias_linear": True,
        "bias_gelu_fusion": False,
        "swiglu": False,
        "group_query_attention": False,
        "num_query_groups": 1,
        "position_embedding_type": "learned_absolute",
        "untie_embeddings_and_output_weights": False,
        "virtual_pipeline_model_parallel_size": None,
        "use_distributed_optimizer": False,
    },
    "llama": {
        **SHAPE,
        "num_layers": 8,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "swiglu": True,
        "group_query_attention": True,
        "num_query_groups": 2,
        "position_embedding_type": "rope",
        "untie_embeddings_and_output_weights": True,
        "virtual_pipeline_model_parallel_size": 2,
        "use_distributed_optimizer": True,
    },
}


def import_megatron():
    """With stand-ins for the few calls that only ask about the machine."""
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        import megatron.core.dist_checkpointing.strategies.torch
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
    # It needs psutil, for a line of the log.
    megatron.core.dist_checkpointing.strategies.filesystem_async._process_memory = lambda: 0
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.Tensor.cuda = lambda tensor: tensor
    forkless = mock.Mock(fork=contextlib.nullcontext)
    megatron.core.tensor_parallel.get_cuda_rng_tracker = lambda: forkless
    return megatron.core


def build(core, args, stage=0, turn=None):
    config = core.transformer.TransformerConfig(
        **{key: getattr(args, key) for key in [*SHAPE, "num_layers", "normalization"]},
        add_bias_linear=args.add_bias_linear,
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu,
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=args.virtual_pipeline_model_parallel_size,
        num_layers_in_last_pipeline_stage=getattr(args, "decoder_last_pipeline_num_layers", None),
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
    )
    last_turn = turn is None or turn == args.virtual_pipeline_model_parallel_size - 1
    return core.models.gpt.GPTModel(
        config,
        core.models.gpt.gpt_layer_specs.get_gpt_layer_local_spec(normalization=args.normalization),
        vocab_size=VOCAB,
        max_sequence_length=args.max_position_embeddings,
        pre_process=stage == 0 and not turn,
        post_process=stage == args.pipeline_model_parallel_size - 1 and last_turn,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        **({} if turn is None else {"vp_stage": turn}),
    ).eval()


def randomise(model, rank, seed, vocab_rows=VOCAB // 2):
    """Every value differs from every other, but for the copies that a run keeps equal."""
    for name, parameter in model.named_parameters():
        cut = getattr(parameter, "tensor_model_parallel", False)
        tied = model.share_embeddings_and_output_weights and parameter.shape[0] == vocab_rows
        random.seed(f"{rank if cut else 0} {'' if tied else (name, seed)}")
        parameter.normal_(std=0.3, generator=torch.Generator().manual_seed(random.getrandbits(40)))


def forward(model):
    tokens = torch.tensor([TOKENS])
    hidden = torch.ones(1, 1, len(TOKENS), len(TOKENS), dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(len(TOKENS))[None], hidden)


def run_pipeline(chunks, rank):
    """Ranks 0 and 1 are the first stage. The last stage returns the logits."""
    for model in chunks:
        if not model.pre_process:
            stream = torch.empty(len(TOKENS), 1, SHAPE["hidden_size"])
            dist.recv(stream, rank ^ 2)
            model.set_input_tensor(stream)
        output = forward(model)
        if not model.post_process:
            dist.send(output.contiguous(), rank ^ 2)
    return output[0]


def read_process_state(weight):
    """Moments that show which weight they belong to."""
    return {"exp_avg": weight.detach() / 2, "exp_avg_sq": weight.detach() ** 2}


def make_optimizer(core, chunks):
    config = core.optimizer.OptimizerConfig(lr=1e-3)
    adam = torch.optim.AdamW(core.optimizer._get_param_groups(chunks, config, None))
    for group in adam.param_groups:
        for weight in group["params"]:
            adam.state[weight] = {
                **read_process_state(weight),
                "step": torch.tensor(ITERATION - 1.0),
            }
    optimizer = object.__new__(core.optimizer.FP32Optimizer)  # Its own start needs a GPU.
    optimizer.optimizer, optimizer.config = adam, config
    return optimizer


def distributed_state(core, chunks):
    """The distributed optimizer needs a GPU too, but the buffers that lay out its file do not."""
    state = {"buckets_coalesced": True}
    data_ranks = core.parallel_state.get_data_parallel_group()
    tensor_ranks = core.parallel_state.get_tensor_model_parallel_group()
    for turn, model in enumerate(chunks):
        names = {weight: name for name, weight in model.named_parameters()}
        buffer = core.distributed.param_and_grad_buffer._ParamAndGradBuffer(
            core.distributed.DistributedDataParallelConfig(use_distributed_optimizer=True),
            torch.float32,
            torch.float32,
            list(names),
            data_ranks,
            bucket_size=None,
            param_to_name=names,
            gradient_scaling_factor=1,
            param_indices=list(range(len(names))),
            nccl_ub=False,
            pg_collection=argparse.Namespace(tp=tensor_ranks, dp_cp=data_ranks),
        )
        flat = buffer.param_data[: buffer.numel_unpadded].clone()
        tensors = {"param": flat, **read_process_state(flat), "numel_unpadded": len(flat)}
        state[turn] = {(torch.float32, torch.float32): tensors}
    return state


def save(core, chunks, args, folder, rank):
    common = {
        "args": args,
        "checkpoint_version": 3.0,
        "iteration": ITERATION,
        "opt_param_scheduler": {"num_steps": (ITERATION - 1) * BATCH, "max_lr": 1e-3},
    }
    keys = ["model"] if len(chunks) == 1 else ["model0", "model1"]
    step = f"iter_{ITERATION:07}"
    # The second number is the pipeline stage, or the expert rank.
    own = folder / "torch" / step / f"mp_rank_{rank % 2:02}_{rank // 2:03}"
    own.mkdir(parents=True)
    models = {
        key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, chunks, strict=True)
    }
    rng = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    optimizer = make_optimizer(core, chunks)
    state = optimizer.state_dict()
    if args.use_distributed_optimizer:
        state = {"optimizer": {"param_groups": [{"step": ITERATION - 1}]}}
        torch.save(distributed_state(core, chunks), own / "distrib_optim.pt")
    rest = {"optimizer": state, "rng_state": rng}
    torch.save({**common, **models, **rest}, own / "model_optim_rng.pt")

    (folder / "torch_dist" / step).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    sharded = {key: model.sharded_state_dict() for key, model in zip(keys, chunks, strict=True)}
    sharded["optimizer"] = optimizer.sharded_state_dict(sharded)
    core.dist_checkpointing.save({**common, **sharded}, str(folder / "torch_dist" / step))
    for kind in ["torch", "torch_dist"] if rank == 0 else []:
        (folder / kind / "latest_checkpointed_iteration.txt").write_text(str(ITERATION))


def join_ranks(core, root, rank):
    # Megatron would spawn this queue's process, which then imports PyTorch again.
    queue = multiprocessing.get_context("fork").Manager().Queue()
    core.dist_checkpointing.strategies.filesystem_async._results_queue = queue
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=RANKS)


def run_on_ranks(function, *arguments):
    """Calls function(*arguments, rank) in a process for each rank, and exits."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=function, args=(*arguments, rank)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=300)
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))


@torch.no_grad()
def run_rank(core, root, rank):
    join_ranks(core, root, rank)
    for name, settings in MODELS.items():
        args = argparse.Namespace(
            **settings,
            max_position_embeddings=40,
            padded_vocab_size=VOCAB,
            rotary_base=500,
            tensor_model_parallel_size=2,
            pipeline_model_parallel_size=2,
            consumed_train_samples=ITERATION * BATCH,
            params_dtype=torch.float32,
            model_type=core.enums.ModelType.encoder_or_decoder,
            attention_backend=core.transformer.enums.AttnBackend.auto,
            exit_signal=signal.SIGTERM,
        )
        turns = args.virtual_pipeline_model_parallel_size
        core.parallel_state.initialize_model_parallel(2, 2, turns)
        chunks = [
            build(core, args, rank // 2, turn) for turn in (range(turns) if turns else [None])
        ]
        for turn, model in enumerate(chunks):
            randomise(model, rank % 2, (rank // 2, turn))
        logits = run_pipeline(chunks, rank)
        save(core, chunks, args, root / name, rank)
        if rank == 3:
            torch.save(logits, root / name / "logits.pt")
        dist.barrier()
        core.parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # Or each rank compiles the activations.
    run_on_ranks(run_rank, import_megatron(), Path(sys.argv[1]).resolve())
