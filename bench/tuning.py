"""Times QLoRA, DPO and GRPO beside TRL on a real model, or compares what the two learn.

Each side makes one pass over the same rows. A speed is that of the whole pass without the start,
so DPO's includes scoring the reference. Each of TRL's settings is run, and the fastest is compared.
"""

import argparse
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from runs import KEEP_MEMORY, Run, has_fast_bf16, measure, print_row
from scale import largest_rank

HERE = Path(__file__).parent
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    rows: Rows
    shared: str  # Flags for both.
    ours: str  # Megalith's batch counts packed rows, and TRL's counts examples.
    theirs: list[str]
    held_out: Rows | None = None


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def problems(path: Path, count: int) -> Rows:
    rows = map(json.loads, path.read_text().splitlines()[:count])
    return [{"prompt": turn("user", row["question"]), "answer": row["answer"]} for row in rows]


def preferences(path: Path, most: int, answer_length: int | None = None) -> Rows:
    """The pairs of one turn that have under `most` characters, with their answers cut if asked."""
    rows = []
    for row in json.loads(path.read_text()):
        *system, asked = row["conversations"]
        sides = {side: row[side]["value"][:answer_length] for side in ("chosen", "rejected")}
        prompt = [each for old in system for each in turn("system", old["value"])]
        pair = {"prompt": prompt + turn("user", asked["value"])}
        pair |= {side: turn("assistant", text) for side, text in sides.items()}
        differs = sides["chosen"] != sides["rejected"]
        if len(system) < 2 and differs and len(json.dumps([pair, pair["prompt"]])) < most:
            rows.append(pair)
    return rows


def sums(count: int) -> Rows:
    pairs = random.Random(0).sample([(a, b) for a in range(2, 40) for b in range(2, 40)], count)
    return [{"prompt": turn("user", f"What is {a} + {b}?"), "answer": str(a + b)} for a, b in pairs]


def batches(size: int, micro_batches: list[int]) -> list[str]:
    flags = [f"--global-batch-size {size} --micro-batch-size {each}" for each in micro_batches]
    return flags + [f"{each} --no-autocast" for each in flags]


def make_task(name: str, args: argparse.Namespace) -> Task:
    if name == "qlora":
        rows = [
            {"prompt": row["prompt"], "completion": turn("assistant", row["answer"])}
            for row in problems(args.gsm8k, 36)
        ]
        flags = "--objective sft --load-in-4bit --lr 2e-4"
        return Task(rows, flags, "--global-batch-size 4 --micro-batch-size 1", batches(9, [1, 3]))
    if name == "grpo":
        flags = "--objective grpo --reward digits --max-completion-length 128 --lr 1e-5"
        return Task(problems(args.gsm8k, 4), flags, "--micro-batch-size 1", batches(8, [2, 8]))
    if name == "grpo-curve":
        flags = "--objective grpo --reward final-number --max-completion-length 16 --lr 3e-4"
        flags += " --global-batch-size 32 --eval-interval 5"
        rows = sums(280)
        return Task(rows[:80], flags, "", ["--micro-batch-size 8"], rows[80:])
    if name == "dpo":
        ours = "--seq-length 1024 --global-batch-size 4 --micro-batch-size 1"
        rows = preferences(args.preferences, 2400)[:24]
        return Task(rows, "--objective dpo --lr 1e-4", ours, batches(12, [1, 2]))
    rows = preferences(args.preferences, 1400, answer_length=150)
    trained = [row for i, row in enumerate(rows) if i % 3]
    ours = "--seq-length 512 --global-batch-size 4"
    return Task(
        trained, "--objective dpo --lr 2e-4 --eval-interval 5", ours, batches(9, [1])[:1], rows[::3]
    )


def commands_for(task: Task, args: argparse.Namespace, folder: Path) -> dict[str, list[str]]:
    shared = ["--load", args.model, "--lora-rank", "16", "--threads", str(args.threads)]
    shared += task.shared.split() + (["--bf16"] if has_fast_bf16(args.build) else [])
    for split, rows in (("train", task.rows), ("valid", task.held_out)):
        if rows:
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            shared += [f"--{split}-data-path", str(folder / f"{split}.jsonl")]
    program = shlex.join([sys.executable, str(HERE / "tuning_rewards.py"), "digits"])
    ours = [str(args.build / "megalith"), "train", "--device", "cpu", "--no-save"]
    ours += [program if word == "digits" else word for word in shared] + task.ours.split()
    commands = {"Megalith": ours}
    if "--load-in-4bit" in ours:
        commands["Megalith, not quantised"] = [word for word in ours if word != "--load-in-4bit"]
    peer = [*KEEP_MEMORY, sys.executable, str(HERE / "trl_objectives.py"), *shared]
    return commands | {f"TRL {flags}": peer + flags.split() for flags in task.theirs}


def speed_of(run: Run, examples: int) -> float:
    """Examples a second. GRPO's two sides draw other completions, so it counts their tokens."""
    steps = [row for row in run.rows if "loss" in row]
    reference = re.search(r"the reference: .* in ([\d.]+) s", run.log)
    seconds = sum(row["seconds"] for row in steps) + (float(reference[1]) if reference else 0)
    tokens = sum(8 * row.get("completions/mean_length", 0) for row in steps)
    return float((tokens or examples) / seconds)


def print_speeds(task: Task, runs: dict[str, list[Run]]) -> None:
    speeds = {name: median(speed_of(run, len(task.rows)) for run in runs[name]) for name in runs}
    print_row(["Trainer", "Speed", "Megalith's ratio", "MiB", "Megalith's share"], is_heading=True)
    for name in sorted(runs, key=lambda name: (name.startswith("TRL"), -speeds[name])):
        memory, ours = runs[name][0].peak_bytes, runs["Megalith"][0].peak_bytes
        cells = [name, f"{speeds[name]:.2f}", f"{speeds['Megalith'] / speeds[name]:.2f}×"]
        print_row([*cells, f"{memory / 2**20:,.0f}", f"{ours / memory:.2f}"])


def print_curves(runs: dict[str, list[Run]]) -> None:
    for name, (run, *_) in runs.items():
        for metric in ("validation_loss", "validation_rewards/accuracies", "validation_reward"):
            curve = [f"{row['iteration']}: {row[metric]:.3f}" for row in run.rows if metric in row]
            if curve:
                print(f"{name}, {metric} at each step: {', '.join(curve)}", flush=True)


def print_memory(args: argparse.Namespace) -> None:
    """QLoRA's planned and measured memory, through a load, a step of 2,048 tokens and a save."""
    flags = f"""--load {args.model} --load-in-4bit --lora-rank 16 --mock-data --seq-length 2048
        --train-iters 1 --bf16 --device cpu --recompute-granularity full""".split()
    program = str(args.build / "megalith")
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--save", folder]
        plan = json.loads(subprocess.check_output([program, "plan", *flags, "--json"]))
        planned, measured = plan["ranks"][0]["peak_bytes"], largest_rank([program, "train", *flags])
    print(f"planned {planned / 2**20:,.0f} MiB, measured {measured / 2**20:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = ["qlora", "dpo", "grpo", "dpo-curve", "grpo-curve", "memory"]
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--preferences", type=Path, help="LLaMA-Factory's dpo_en_demo.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--trl", default="", metavar="REGEX", help="run only these of TRL's settings"
    )
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()

    for name in args.tasks:
        if name == "memory":
            print_memory(args)
            continue
        task = make_task(name, args)
        runs: dict[str, list[Run]] = {}
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(args.rounds):
                for trainer, command in commands_for(task, args, Path(folder)).items():
                    if not trainer.startswith("TRL") or re.search(args.trl, trainer):
                        runs.setdefault(trainer, []).append(measure(command))
        print(f"\n{name}: {len(task.rows)} rows, {args.threads} threads, {args.rounds} rounds")
        print_curves(runs) if task.held_out else print_speeds(task, runs)


if __name__ == "__main__":
    main()
