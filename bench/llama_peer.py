"""Times llama.cpp on random weights of a benchmark shape. Prints its rates as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from shapes import SHAPES, Shape


def write_model(path: Path, shape: Shape, kind: Any) -> None:
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(shape.length)
    file.add_embedding_length(shape.width)
    file.add_block_count(shape.layers)
    file.add_feed_forward_length(shape.mlp_width)
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.kv_heads)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_vocab_size(shape.vocab)
    file.add_tokenizer_model("none")

    width, kv_width, mlp = shape.width, shape.width // shape.heads * shape.kv_heads, shape.mlp_width
    block = {"attn_q": (width, width), "attn_k": (kv_width, width), "attn_v": (kv_width, width)}
    block |= {"attn_output": (width, width), "ffn_down": (width, mlp)}
    block |= {"ffn_gate": (mlp, width), "ffn_up": (mlp, width)}
    matrices, norms = {"token_embd": (shape.vocab, width)}, ["output_norm"]
    for layer in range(shape.layers):
        matrices |= {f"blk.{layer}.{name}": size for name, size in block.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    random = np.random.default_rng(0)
    for name, size in matrices.items():
        values = gguf.quantize(0.02 * random.standard_normal(size, np.float32), kind)
        file.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    for name in norms:
        file.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def rates(model: Any, shape: Shape, args: argparse.Namespace, flash: bool) -> tuple[float, float]:
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type = shape.length, int(flash)
    settings.n_threads = settings.n_threads_batch = args.threads
    context: Any = llama_cpp.llama_init_from_model(model, settings)

    def feed(ids: list[int]) -> int:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama_decode failed")
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, (shape.vocab,)).argmax())

    def restart() -> int:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        return feed([1])

    restart()
    start = time.perf_counter()
    feed(list(range(args.prompt)))
    prompt = args.prompt / (time.perf_counter() - start)
    token, start = restart(), time.perf_counter()
    for _ in range(args.new):
        token = feed([token])
    decoding = args.new / (time.perf_counter() - start)
    llama_cpp.llama_free(context)
    return prompt, decoding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=["bf16", "fp16"])
    parser.add_argument("file", type=Path, help="written if it is not there")
    for flag in ("--prompt", "--new", "--threads"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    shape, kinds = SHAPES[args.shape], gguf.GGMLQuantizationType
    if not args.file.exists():
        write_model(args.file, shape, kinds.BF16 if args.type == "bf16" else kinds.F16)
    llama_cpp.llama_backend_init()
    defaults = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_load_from_file(bytes(args.file), defaults)
    # For each phase, the faster of its two attention kernels.
    both = [rates(model, shape, args, flash) for flash in (False, True)]
    prompt, decoding = map(max, zip(*both, strict=True))
    features = llama_cpp.llama_print_system_info().decode()
    print(json.dumps({"prompt": prompt, "decoding": decoding, "features": features}))


if __name__ == "__main__":
    main()
