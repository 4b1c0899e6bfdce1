"""Trains the same models with Megalith and with PyTorch, in turns, and prints the medians."""

import argparse
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from matplotlib import pyplot
from runs import KEEP_MEMORY, has_fast_bf16, measure, megalith_command, peer_command, print_row
from shapes import SHAPES

OURS, EAGER, COMPILED = "Megalith", "PyTorch", "torch.compile"
HEADINGS = ["Model", "Type", "Tokens/s", "Eager", "Compiled", "Ratio", "Of peak"]
HEADINGS += ["MiB", "PyTorch", "Ratio"]


@dataclass(frozen=True)
class Result:
    speeds: dict[str, float]  # Tokens a second, by trainer.
    memory: dict[str, float]
    peak_flops: float


def compare(name: str, precision: str, args: argparse.Namespace) -> Result:
    shape = SHAPES[name]
    common = ["--threads", str(args.threads), "--device", "cpu"]
    common += ["--bf16"] if precision == "bf16" else []
    commands = {OURS: megalith_command(args.build, name), EAGER: peer_command(name)}
    if not args.eager_only and not shape.dropout:
        commands[COMPILED] = [*KEEP_MEMORY, *peer_command(name), "--compile"]
    peaks, rounds = [], []
    for _ in range(args.rounds):
        probe = [args.build / "fma_peak", str(args.threads)]
        peaks.append(float(subprocess.check_output(probe)))
        rounds.append({side: measure(command + common) for side, command in commands.items()})
    return Result(
        {side: shape.tokens / median(runs[side].seconds for runs in rounds) for side in commands},
        {side: median(runs[side].peak_bytes for runs in rounds) for side in commands},
        median(peaks) * 1e9,
    )


def row_of(name: str, precision: str, result: Result) -> list[str]:
    """The ratios are to the faster of the peers, and to the smaller."""
    shape, speeds = SHAPES[name], result.speeds
    fastest = max(speed for side, speed in speeds.items() if side != OURS)
    smallest = min(size for side, size in result.memory.items() if side != OURS)
    share = speeds[OURS] * shape.flops_per_token / result.peak_flops
    return [
        f"{shape.title}, {shape.batch}×{shape.length}",
        precision,
        *(f"{speeds[side]:,.0f}" if side in speeds else "" for side in (OURS, EAGER, COMPILED)),
        f"{speeds[OURS] / fastest:.2f}×",
        f"{share:.0%} of {result.peak_flops / 1e9:.0f}" if precision == "fp32" else "",
        *(f"{size / 2**20:,.0f}" for size in (result.memory[OURS], smallest)),
        f"{result.memory[OURS] / smallest:.2f}×",
    ]


def draw(results: dict[tuple[str, str], Result], threads: int, path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "megalith"})
    figure, axes = pyplot.subplots(figsize=(7, 1 + 0.55 * len(results)), layout="constrained")
    colours = {OURS: "#1f6feb", COMPILED: "#8c959f", EAGER: "#d0d7de"}
    for place, (side, colour) in enumerate(colours.items()):
        ratios = {
            row + 0.27 * (place - 1): result.speeds[side] / result.speeds[EAGER]
            for row, result in enumerate(results.values())
            if side in result.speeds
        }
        bars = axes.barh(list(ratios), list(ratios.values()), 0.25, color=colour, label=side)
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    titles = [f"{SHAPES[name].title}, {precision}" for name, precision in results]
    axes.set_yticks(range(len(results)), titles)
    axes.set(xlabel=f"Training speed on {threads} CPU cores, over eager PyTorch's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["gpt2", "smollm2", "llama68m", "small", "gpt2-dropout"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=usual)
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    parser.add_argument("--compile", action="store_false", dest="eager_only", help="the default")
    parser.add_argument("--chart", type=Path, help="also draw the speeds, as SVG")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()

    print(f"{args.threads} threads, medians of {args.rounds} rounds\n")
    print_row(HEADINGS, is_heading=True)
    results = {}
    for precision in args.precisions or ["fp32", *["bf16"] * has_fast_bf16(args.build)]:
        for name in args.shapes:
            results[name, precision] = compare(name, precision, args)
            print_row(row_of(name, precision, results[name, precision]))
    if args.chart:
        draw(results, args.threads, args.chart)


if __name__ == "__main__":
    main()
