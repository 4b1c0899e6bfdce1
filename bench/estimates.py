"""`plan --gpu` beside the speeds that NVIDIA's NeMo 24.07 and torchtitan publish."""

import argparse
import json
import subprocess
from pathlib import Path

from runs import print_row

USUAL = "--bf16 --hidden-dropout 0 --attention-dropout 0 --zero-stage 1"
LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights"
)
SHAPE = (
    "--num-layers {} --hidden-size {} --ffn-hidden-size {} --num-attention-heads {} "
    "--num-query-groups {} --vocab-size {} --seq-length {}"
)
MODELS = {
    "GPT-3 5B": (24, 4096, 16384, 32, 32, 51200, 2048),
    "GPT-3 20B": (44, 6144, 24576, 48, 48, 51200, 2048),
    "GPT-3 175B": (96, 12288, 49152, 96, 96, 51200, 2048),
    "Llama 2 7B": (32, 4096, 11008, 32, 32, 32000, 4096),
    "Llama 2 13B": (40, 5120, 13824, 40, 40, 32000, 4096),
    "Llama 2 70B": (80, 8192, 28672, 64, 8, 32000, 4096),
    "Llama 3 8B": (32, 4096, 14336, 32, 8, 128256, 8192),
    "Llama 3 70B": (80, 8192, 28672, 64, 8, 128256, 8192),
    "Llama 3 405B": (126, 16384, 53248, 128, 8, 128256, 8192),
}
SETTINGS = {
    "FSDP": "--zero-stage 3",
    "recomputed": "--recompute-granularity full",
    "FP8": "--fp8-format hybrid",
    "length": "--seq-length {}",
    "TP": "--tensor-model-parallel-size {} --sequence-parallel --tp-comm-overlap",
    "PP": "--pipeline-model-parallel-size {}",
    "chunk": "--num-layers-per-virtual-pipeline-stage {}",
}
# The model, the GPUs, the micro-batch, the global batch, the settings, and tokens/s for a GPU.
RUNS = {
    "Megatron Core in NeMo": [
        ("GPT-3 5B", "64 H100", 4, 2048, "FP8", 23574),
        ("GPT-3 20B", "64 H100", 2, 256, "FP8, TP 2", 5894),
        ("GPT-3 175B", "128 H100", 1, 256, "FP8, TP 4, PP 8, chunk 2", 745),
        ("GPT-3 175B", "512 H100", 2, 2048, "FP8, TP 4, PP 8, chunk 2", 832),
        ("Llama 2 7B", "8 H100", 1, 128, "FP8", 16634),
        ("Llama 2 13B", "16 H100", 1, 128, "FP8, PP 4, chunk 1", 8715),
        ("Llama 2 70B", "64 H100", 1, 128, "FP8, TP 4, PP 4, chunk 1", 1717),
    ],
    "torchtitan": [
        ("Llama 2 13B", "64 A100", 2, 128, "FSDP", 2162),
        ("Llama 2 70B", "64 A100", 2, 128, "FSDP, recomputed", 353),
        ("Llama 3 8B", "64 A100", 1, 64, "FSDP", 2973),
        ("Llama 3 70B", "64 A100", 1, 64, "FSDP, recomputed", 331),
        ("Llama 3 8B", "8 H100", 2, 16, "FSDP", 6667),
        ("Llama 3 8B", "128 H100", 2, 256, "FSDP", 6514),
        ("Llama 3 8B", "8 H100", 2, 16, "FSDP, FP8", 8532),
        ("Llama 3 8B", "8 H100", 1, 8, "FSDP, FP8, recomputed, length 32768", 3890),
        ("Llama 3 70B", "256 H100", 16, 512, "FSDP, FP8, recomputed, TP 8", 876),
        ("Llama 3 405B", "512 H100", 2, 256, "FSDP, FP8, recomputed, TP 8, PP 8, chunk 8", 128),
    ],
}


def estimate(program: Path, model: str, gpus: str, micro: int, batch: int, settings: str) -> float:
    flags = [USUAL, LLAMA if "Llama" in model else "", SHAPE.format(*MODELS[model])]
    flags += ["--world-size {} --gpu {}".format(*gpus.split())]
    flags += [f"--micro-batch-size {micro} --global-batch-size {batch}"]
    for name, *values in map(str.split, settings.split(", ")):
        flags.append(SETTINGS[name].format(*values))
    command = [str(program), "plan", "--json", *" ".join(flags).split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(json.loads(done.stdout)["estimate"]["tokens_per_second_per_gpu"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    program = parser.parse_args().build / "megalith"
    print_row(["Model", "GPUs", "Batch", "Settings", "Published", "Estimate", "Error"], True)
    for trainer, runs in RUNS.items():
        print_row([f"**{trainer}**", *[""] * 6])
        for model, gpus, micro, batch, settings, published in runs:
            ours = estimate(program, model, gpus, micro, batch, settings)
            cells = [model, gpus, f"{batch:,}", settings, f"{published:,}", f"{ours:,.0f}"]
            print_row([*cells, f"{ours / published - 1:+.0%}"])


if __name__ == "__main__":
    main()
