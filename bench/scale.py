"""Data and context parallelism against one rank, and what each ZeRO stage holds."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from runs import measure, megalith_command, peer_command, print_row
from shapes import SHAPES, WARM_UP_STEPS

MIB = 2**20
LONG = 8192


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


def context(build: Path, rounds: int) -> None:
    """One sequence a step. Two threads on one rank show what the machine's second core can add."""
    program = str(build / "megalith")
    flags = f"""--mock-data --vocab-size 8192 --num-layers 4 --hidden-size 512 --swiglu
        --num-attention-heads 8 --num-query-groups 4 --position-embedding-type rope
        --normalization RMSNorm --disable-bias-linear --hidden-dropout 0 --attention-dropout 0
        --seq-length {LONG} --micro-batch-size 1 --global-batch-size 1
        --train-iters {WARM_UP_STEPS + 2} --device cpu"""
    layouts = [
        "--threads 1",
        "--threads 2",
        "--threads 1 --nproc-per-node 2 --context-parallel-size 2",
    ]
    jobs = [f"{flags} {layout}".split() for layout in layouts]
    times = [[measure([program, "train", *job]).seconds for job in jobs] for _ in range(rounds)]
    print_row(["Layout", "Tokens/s", "Speed", "Activations of a rank"], is_heading=True)
    for index, job in enumerate(jobs):
        seconds = median(each[index] for each in times)
        plan = json.loads(subprocess.check_output([program, "plan", *job, "--json"]))
        size = max(rank["activations_bytes"] for rank in plan["ranks"])
        gain = median(each[0] / each[index] for each in times)
        print_row(
            [
                f"`{layouts[index]}`",
                f"{LONG / seconds:,.0f}",
                f"{gain:.2f}×",
                f"{size / MIB:,.0f} MiB",
            ]
        )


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
    parser.add_argument("--only", choices=["speed", "memory", "context"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    if args.only in (None, "memory"):
        memory(args.build)
    if args.only in (None, "speed"):
        speed(args.build, args.rounds)
    if args.only in (None, "context"):
        context(args.build, args.rounds)


if __name__ == "__main__":
    main()
