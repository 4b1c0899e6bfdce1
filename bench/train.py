"""Trains the same models with Megalith and with PyTorch, in turns, and prints the medians."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from shapes import SHAPES, WARM_UP_STEPS

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Run:
    seconds: float  # Of a step.
    peak_bytes: float  # Resident.


def measure(command: list[str]) -> Run:
    # These pin OpenBLAS to an old kernel on some machines, which would be unfair to the peer.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    with tempfile.TemporaryDirectory() as folder:
        metrics, log = Path(folder, "metrics.jsonl"), Path(folder, "log")
        with log.open("w") as output:
            full = [*command, "--metrics-file", str(metrics)]
            process = subprocess.Popen(full, stdout=output, stderr=output, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
        rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Run(median(row["seconds"] for row in rows[WARM_UP_STEPS:]), usage.ru_maxrss * 1024)


def compare(name: str, args: argparse.Namespace) -> tuple[Run, Run]:
    shape = SHAPES[name]
    common = ["--threads", str(args.threads), "--device", args.device] + ["--bf16"] * args.bf16
    ours = [str(args.build / "megalith"), "train", *shape.megalith_flags(), *common]
    ours += ["--train-iters", str(WARM_UP_STEPS + shape.steps)]
    peer = [sys.executable, str(HERE / "torch_peer.py"), name, *common]
    peer += ["--compile"] * args.compile
    rounds = [(measure(ours), measure(peer)) for _ in range(args.rounds)]

    def middle(side: int) -> Run:
        runs = [pair[side] for pair in rounds]
        return Run(median(r.seconds for r in runs), median(r.peak_bytes for r in runs))

    return middle(0), middle(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["gpt2", "smollm2", "small"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true", help="give the peer torch.compile")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build/release")
    args = parser.parse_args()

    peak = float(subprocess.check_output([args.build / "fma_peak", str(args.threads)]))
    print(f"{args.threads} threads, FMA peak {peak:.0f} GFLOP/s, medians of {args.rounds} rounds\n")
    print(
        "| Model | Tokens/s | PyTorch | Ratio | Share of peak | PyTorch | MiB | PyTorch | Ratio |"
    )
    print("|---" * 9 + "|")
    for name in args.shapes:
        shape = SHAPES[name]
        ours, peer = runs = compare(name, args)
        speeds = [shape.tokens / run.seconds for run in runs]
        cells = [
            f"{shape.title}, {shape.batch}×{shape.length}",
            *(f"{speed:,.0f}" for speed in speeds),
            f"{peer.seconds / ours.seconds:.2f}×",
            *(f"{speed * shape.flops_per_token / (peak * 1e9):.0%}" for speed in speeds),
            *(f"{run.peak_bytes / 2**20:,.0f}" for run in runs),
            f"{ours.peak_bytes / peer.peak_bytes:.2f}×",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
