"""Trains GPT-2 in bf16 beside fp32, and at longer sequences beside 1,024."""

import argparse
import subprocess
from pathlib import Path
from statistics import median

from runs import Run, measure, megalith_command, peer_command, print_row
from shapes import SHAPES


def in_turns(commands: list[list[str]], rounds: int) -> list[list[Run]]:
    """Each command's runs."""
    turns = [[measure([*each, "--device", "cpu"]) for each in commands] for _ in range(rounds)]
    return [list(runs) for runs in zip(*turns, strict=True)]


def speed(name: str, runs: list[Run]) -> float:
    return SHAPES[name].tokens / median(run.seconds for run in runs)


def compare_precisions(build: Path, rounds: int) -> None:
    ours = megalith_command(build, "gpt2")
    commands = {"fp32": ours, "bf16": [*ours, "--bf16"]}
    if "instruction set AMX" in subprocess.check_output([ours[0], "--version"], text=True):
        commands["bf16 without AMX"] = ["env", "MEGALITH_INSTRUCTIONS=AVX3", *ours, "--bf16"]
        # Without the instructions, PyTorch's bf16 takes minutes for a step.
        commands["PyTorch's bf16 autocast"] = [*peer_command("gpt2"), "--bf16"]
        commands["The same, compiled"] = [*peer_command("gpt2"), "--bf16", "--compile"]
    speeds = [speed("gpt2", runs) for runs in in_turns(list(commands.values()), rounds)]
    print_row(["Precision", "Tokens/s", "Over fp32"], is_heading=True)
    for name, each in zip(commands, speeds, strict=True):
        print_row([name, f"{each:,.0f}", f"{each / speeds[0]:.2f}×"])


def compare_lengths(build: Path, rounds: int) -> None:
    names = ["gpt2", "gpt2-4096", "gpt2-8192"]
    results = in_turns([megalith_command(build, name) for name in names], rounds)
    print_row(["Sequence", "GFLOP/s", "MiB"], is_heading=True)
    for name, runs in zip(names, results, strict=True):
        flops = speed(name, runs) * SHAPES[name].flops_per_token
        memory = median(run.peak_bytes for run in runs)
        print_row([f"{SHAPES[name].length:,}", f"{flops / 1e9:.0f}", f"{memory / 2**20:,.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    compare_precisions(args.build, args.rounds)
    print()
    compare_lengths(args.build, args.rounds)


if __name__ == "__main__":
    main()
