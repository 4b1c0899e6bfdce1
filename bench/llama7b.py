"""Writes random weights with the size and layout of NVIDIA's Llama 2 7B DMC file, and decodes them.

Takes 14 GB of memory and of disk. A file that is already there is kept.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

LAYERS, WIDTH, HEADS, MLP, VOCAB = 32, 4096, 32, 11008, 32000


def write(path: Path) -> None:
    import torch  # Here, since a child's peak memory counts from its parent's.

    pool = torch.empty(VOCAB * WIDTH + 2**20, dtype=torch.bfloat16).normal_(std=0.02)

    def matrix(rows: int, columns: int) -> torch.Tensor:
        first = int(torch.randint(2**20, ()))
        return pool[first : first + rows * columns].view(rows, columns).clone()

    ones = torch.ones(WIDTH, dtype=torch.bfloat16)
    model = {"embedding.word_embeddings.weight": matrix(VOCAB, WIDTH)}
    for layer in range(LAYERS):
        tensors = {
            "self_attention.linear_proj.weight": matrix(WIDTH, WIDTH),
            "self_attention.linear_qkv.layer_norm_weight": ones.clone(),
            "self_attention.linear_qkv.weight": matrix(3 * WIDTH, WIDTH),
            "mlp.linear_fc1.layer_norm_weight": ones.clone(),
            "mlp.linear_fc1.weight": matrix(2 * MLP, WIDTH),
            "mlp.linear_fc2.weight": matrix(WIDTH, MLP),
        }
        head = WIDTH // HEADS
        tensors["self_attention.linear_qkv.weight"][2 * head - 1 :: 3 * head] *= 20  # Some merge.
        model |= {f"decoder.layers.{layer}.{name}": value for name, value in tensors.items()}
    model |= {"decoder.final_layernorm.weight": ones, "output_layer.weight": matrix(VOCAB, WIDTH)}
    args = argparse.Namespace(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        ffn_hidden_size=MLP,
        num_attention_heads=HEADS,
        max_position_embeddings=4096,
        padded_vocab_size=VOCAB,
        position_embedding_type="rope",
        normalization="RMSNorm",
        norm_epsilon=1e-5,
        swiglu=True,
        add_bias_linear=False,
        untie_embeddings_and_output_weights=True,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        params_dtype=torch.bfloat16,
        dmc_cr=4.0,
        dmc_window_size=12,
        dmc_init_val=5,
    )
    partial = path.with_suffix(".part")
    torch.save({"args": args, "checkpoint_version": 3.0, "iteration": 0, "model": model}, partial)
    partial.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    if not args.file.exists():
        writer = multiprocessing.Process(target=write, args=(args.file,))
        writer.start()
        writer.join()
    flags = ["--prompt-tokens", ",".join(map(str, range(1, 65))), "--max-new-tokens", "16"]
    command = [args.build / "megalith", "generate", "--load", args.file, *flags]
    process = subprocess.Popen([*command, "--device", "cpu", "--json"], stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0 or not process.stdout:
        sys.exit(1)
    size, peak = args.file.stat().st_size, usage.ru_maxrss * 1024
    speed = json.load(process.stdout)["tokens_per_second"]
    print(f"{size / 1e9:.2f} GB in {peak / 1e9:.2f} GB, {peak / size:.3f}×; {speed:.2f} tokens/s")


if __name__ == "__main__":
    main()
