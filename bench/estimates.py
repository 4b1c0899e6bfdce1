"""`plan --gpu` beside the speeds that torchtitan publishes in its docs/performance.md."""

import argparse
import json
import subprocess
from pathlib import Path

from runs import print_row

LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --bf16 "
    "--untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --zero-stage 3"
)
# Layers, hidden size, MLP size, heads, key and value heads, vocabulary, sequence length.
MODELS = {
    "Llama 2 13B": (40, 5120, 13824, 40, 40, 32000, 4096),
    "Llama 2 70B": (80, 8192, 28672, 64, 8, 32000, 4096),
    "Llama 3 8B": (32, 4096, 14336, 32, 8, 128256, 8192),
    "Llama 3 70B": (80, 8192, 28672, 64, 8, 128256, 8192),
    "Llama 3 405B": (126, 16384, 53248, 128, 8, 128256, 8192),
}
FLAGS = "num-layers hidden-size ffn-hidden-size num-attention-heads num-query-groups vocab-size seq-length"
SETTINGS = {
    "recomputed": "--recompute-granularity full",
    "FP8": "--fp8-format hybrid --fp8-recipe tensorwise",
    "32k": "--seq-length 32768",
    "TP 8": "--tensor-model-parallel-size 8 --sequence-parallel --tp-comm-overlap",
    "PP 8": "--pipeline-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 8",
}
# The model, the GPUs, the micro-batch, the global batch, the settings, and tokens/s for a GPU.
RUNS = [
    ("Llama 2 13B", 64, "A100", 2, 128, [], 2162),
    ("Llama 2 70B", 64, "A100", 2, 128, ["recomputed"], 353),
    ("Llama 3 8B", 64, "A100", 1, 64, [], 2973),
    ("Llama 3 70B", 64, "A100", 1, 64, ["recomputed"], 331),
    ("Llama 3 8B", 8, "H100", 2, 16, [], 6667),
    ("Llama 3 8B", 128, "H100", 2, 256, [], 6514),
    ("Llama 3 8B", 8, "H100", 2, 16, ["FP8"], 8532),
    ("Llama 3 8B", 8, "H100", 1, 8, ["FP8", "recomputed", "32k"], 3890),
    ("Llama 3 70B", 256, "H100", 16, 512, ["FP8", "recomputed", "TP 8"], 876),
    ("Llama 3 405B", 512, "H100", 2, 256, ["FP8", "recomputed", "TP 8", "PP 8"], 128),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    program = parser.parse_args().build / "megalith"
    print_row(["Model", "GPUs", "Batch", "Settings", "Published", "Estimate", "Error"], True)
    for model, count, gpu, micro, batch, settings, published in RUNS:
        shape = (
            f"--{flag} {value}" for flag, value in zip(FLAGS.split(), MODELS[model], strict=True)
        )
        job = f"--gpu {gpu} --world-size {count} --micro-batch-size {micro} --global-batch-size {batch}"
        words = " ".join([LLAMA, job, *shape, *map(SETTINGS.__getitem__, settings)]).split()
        done = subprocess.run(
            [program, "plan", "--json", *words], capture_output=True, text=True, check=True
        )
        ours = json.loads(done.stdout)["estimate"]["tokens_per_second_per_gpu"]
        cells = [model, f"{count} {gpu}", str(batch), ", ".join(settings), f"{published:,}"]
        print_row([*cells, f"{ours:,.0f}", f"{ours / published - 1:+.0%}"])


if __name__ == "__main__":
    main()
