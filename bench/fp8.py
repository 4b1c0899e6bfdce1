"""Compares the validation losses of one small model, trained in bf16 and in each FP8 recipe."""

import argparse
import json
import subprocess
from pathlib import Path

from runs import print_row

RUN = """train --num-layers 2 --hidden-size 256 --num-attention-heads 4 --ffn-hidden-size 768
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --seq-length 128 --global-batch-size 16
    --train-iters 1000 --lr 2e-3 --min-lr 2e-4 --lr-warmup-iters 50 --lr-decay-style cosine
    --split 95,5,0 --bf16 --no-save --json"""
RECIPES = {
    "tensorwise": "--fp8-format hybrid --fp8-recipe tensorwise",
    "delayed": "--fp8-format hybrid --fp8-recipe delayed",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}
LAYOUT = "--nproc-per-node 2 --tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file of a few megabytes, which is read as bytes")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    parser.add_argument("--seed", default="1234")
    args = parser.parse_args()

    def loss(flags: str) -> float:
        command = [args.build / "megalith", *f"{RUN} {flags}".split(), "--data-path", args.text]
        command += ["--seed", args.seed]
        done = subprocess.run(command, capture_output=True, check=True)
        return float(json.loads(done.stdout)["validation_loss"])

    print_row(["Recipe", "One process", "Two tensor ranks"], is_heading=True)
    usual = None
    for name, flags in {"bf16": "", **RECIPES}.items():
        losses = [loss(flags), loss(f"{flags} {LAYOUT}")]
        usual = usual or losses[0]
        print_row([name, *(f"{each:.4f} ({each / usual - 1:+.2%})" for each in losses)])


if __name__ == "__main__":
    main()
