"""Trains GPT-2 at longer sequences beside 1,024."""

import argparse
from pathlib import Path
from statistics import median

from runs import Run, measure, megalith_command, print_row
from shapes import SHAPES


def in_turns(commands: list[list[str]], rounds: int) -> list[list[Run]]:
    """Each command's runs."""
    turns = [[measure([*each, "--device", "cpu"]) for each in commands] for _ in range(rounds)]
    return [list(runs) for runs in zip(*turns, strict=True)]


def speed(name: str, runs: list[Run]) -> float:
    return SHAPES[name].tokens / median(run.seconds for run in runs)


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
    compare_lengths(args.build, args.rounds)


if __name__ == "__main__":
    main()
