"""Trains the same models with Megalith and with PyTorch, in turns, and prints the medians."""

import argparse
import os
import subprocess
from pathlib import Path
from statistics import median

from runs import measure, megalith_command, peer_command
from shapes import SHAPES

HEADINGS = [
    "Model",
    "Tokens/s",
    "PyTorch",
    "Ratio",
    "Of peak",
    "PyTorch",
    "MiB",
    "PyTorch",
    "Ratio",
]


def compare(name: str, peak_flops: float, args: argparse.Namespace) -> list[str]:
    shape = SHAPES[name]
    common = ["--threads", str(args.threads), "--device", "cpu"]
    commands = [
        megalith_command(args.build, name),
        peer_command(name) + ["--compile"] * args.compile,
    ]
    rounds = [[measure(command + common) for command in commands] for _ in range(args.rounds)]
    sides = list(zip(*rounds, strict=True))
    speeds = [shape.tokens / median(run.seconds for run in runs) for runs in sides]
    memory = [median(run.peak_bytes for run in runs) for runs in sides]
    return [
        f"{shape.title}, {shape.batch}×{shape.length}",
        *(f"{speed:,.0f}" for speed in speeds),
        f"{speeds[0] / speeds[1]:.2f}×",
        *(f"{speed * shape.flops_per_token / peak_flops:.0%}" for speed in speeds),
        *(f"{size / 2**20:,.0f}" for size in memory),
        f"{memory[0] / memory[1]:.2f}×",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["gpt2", "smollm2", "small"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--compile", action="store_true", help="give the peer torch.compile")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()

    peak = float(subprocess.check_output([args.build / "fma_peak", str(args.threads)]))
    print(f"{args.threads} threads, FMA peak {peak:.0f} GFLOP/s, medians of {args.rounds} rounds\n")
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for name in args.shapes:
        print(f"| {' | '.join(compare(name, peak * 1e9, args))} |", flush=True)


if __name__ == "__main__":
    main()
