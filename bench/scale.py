"""Data parallelism against one rank and against PyTorch's DDP, and what each ZeRO stage holds."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from runs import measure, megalith_command, peer_command, print_row
from shapes import SHAPES

MIB = 2**20


def speed(build: Path, rounds: int) -> None:
    """Each side takes the same four micro-batches a step, with one thread for each rank."""
    common = ["--threads", "1", "--device", "cpu"]
    ours = megalith_command(build, "gpt2-four")
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nproc-per-node", "2"]
    commands = {
        "One rank": ours,
        "Two ranks": [*ours, "--nproc-per-node", "2"],
        "PyTorch DDP, two ranks": [*torchrun, *peer_command("gpt2-four")[1:]],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            times[name].append(measure(command + common).seconds)
    print_row(["GPT-2 124M, 4×1024 a step", "Tokens/s", "Two ranks are"], is_heading=True)
    for name, seconds in times.items():
        rate = SHAPES["gpt2-four"].tokens / median(seconds)
        print_row([name, f"{rate:.0f}", f"{median(seconds) / median(times['Two ranks']):.2f}×"])


def anonymous_bytes(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def children(pid: int) -> list[int]:
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return []


def largest_rank(command: list[str]) -> int:
    """The most anonymous resident memory that any one process has, sampled every 5 ms."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        while run.poll() is None:
            peak = max(peak, *map(anonymous_bytes, [run.pid, *children(run.pid)]))
            time.sleep(0.005)
        if run.returncode != 0:
            sys.exit(run.communicate()[1].decode())
    return peak


def memory(build: Path) -> None:
    """Every run loads a checkpoint, takes a step and saves."""
    program = str(build / "megalith")
    layouts = [f"--nproc-per-node 4 --zero-stage {stage}" for stage in range(4)]
    layouts.append(
        "--nproc-per-node 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    )
    print_row(["Layout", "Model state", "Planned", "Measured"], is_heading=True)
    with tempfile.TemporaryDirectory() as folder:
        start = ["--save", f"{folder}/start", "--train-iters", "2", "--exit-interval", "1"]
        largest_rank([program, "train", *SHAPES["deep"].megalith_flags(), *start])
        for layout in ["--nproc-per-node 1", *layouts]:
            with tempfile.TemporaryDirectory() as end:
                flags = ["--load", f"{folder}/start", "--save", end, *layout.split()]
                plan = subprocess.run([program, "plan", *flags, "--json"], capture_output=True)
                rank = max(json.loads(plan.stdout)["ranks"], key=lambda row: row["peak_bytes"])
                state = sum(rank[f"{kind}_bytes"] for kind in ("weights", "gradients", "optimizer"))
                sizes = (state, rank["peak_bytes"], largest_rank([program, "train", *flags]))
            print_row([f"`{layout}`", *(f"{size / MIB:,.0f} MiB" for size in sizes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    if args.only != "speed":
        memory(args.build)
    if args.only != "memory":
        speed(args.build, args.rounds)


if __name__ == "__main__":
    main()
