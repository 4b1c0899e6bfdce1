"""Tunes a real model with LoRA on GSM8K's questions and answers, with Megalith and with TRL.

The two share a recipe and nothing else: each makes its own ids, order and adapter start. PEFT then
scores both adapters on the same held-out problems.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import PeftModel
from runs import KEEP_MEMORY, Run, has_fast_bf16, measure, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer

TRAINED, HELD_OUT, RATE = 256, 64, 2e-4
# Ways for TRL to take about 9 examples a step, as Megalith does. The fastest is compared.
TRL_SETTINGS = {
    "one": "--micro-batch 1 --accumulation 9",
    "sorted": "--micro-batch 3 --accumulation 3 --by-length",
    "packed": "--pack 512 --micro-batch 1 --accumulation 4",
}
UNCOMPILED = list(TRL_SETTINGS)  # Compiling takes longer than the whole job does without it.
TRL_SETTINGS |= {f"{name}-compiled": f"{flags} --compile" for name, flags in TRL_SETTINGS.items()}
factory: Any = AutoModelForCausalLM


def held_out_loss(name: str, adapter: Path | None, lines: list[str]) -> float:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = factory.from_pretrained(name, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    total, counted = 0.0, 0
    for row in map(json.loads, lines):
        asked = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer(row["answer"]).input_ids, tokenizer.eos_token_id]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
        loss = torch.nn.functional.cross_entropy(logits[0], torch.tensor(answer), reduction="sum")
        total, counted = total + loss.item(), counted + len(answer)
    return total / counted


def commands_for(args: argparse.Namespace, folder: Path) -> dict[str, list[str]]:
    """Megalith runs with its defaults. Each side saves in a folder of its own name."""
    data = str(folder / "train.jsonl")
    ours = [str(args.build / "megalith"), "train", "--load", args.model, "--train-data-path", data]
    ours += ["--prompt-key", "question", "--completion-key", "answer", "--lora-rank", "16"]
    commands = {"Megalith": [*ours, "--device", "cpu"]}
    peer = [sys.executable, str(Path(__file__).with_name("trl_peer.py")), args.model, data]
    commands |= {name: [*KEEP_MEMORY, *peer, *TRL_SETTINGS[name].split()] for name in args.trl}
    shared = ["--lr", str(RATE), "--threads", str(args.threads)]
    shared += ["--bf16"] if has_fast_bf16(args.build) else []
    return {name: [*command, *shared] for name, command in commands.items()}


def examples_a_second(runs: list[Run]) -> float:
    return median(TRAINED / (run.steps * run.seconds) for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, default=UNCOMPILED)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()

    lines = args.data.read_text().splitlines(keepends=True)[: TRAINED + HELD_OUT]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train.jsonl").write_text("".join(lines[:TRAINED]))
        commands = commands_for(args, folder)
        runs: dict[str, list[Run]] = {name: [] for name in commands}
        for turn in range(args.rounds):
            for name, command in commands.items():
                runs[name].append(measure([*command, "--save", f"{folder}/{name}-{turn}"]))
        speeds = {name: examples_a_second(runs[name]) for name in commands}
        best = max(args.trl, key=lambda name: speeds[name])
        adapters = [None, max(folder.glob("Megalith-0/iter_*")), folder / f"{best}-0"]
        losses = [held_out_loss(args.model, adapter, lines[TRAINED:]) for adapter in adapters]

    precision = "bf16" if has_fast_bf16(args.build) else "fp32"
    print(f"{args.threads} threads, {precision}, medians of {args.rounds} rounds")
    for name in commands:
        print(f"{name}: {runs[name][0].steps} steps, {speeds[name]:.2f} examples a second")
    headings = ["Examples/s", "TRL", "Ratio", "Held-out loss before", "After", "TRL", "MiB", "TRL"]
    print_row(headings, is_heading=True)
    ours, theirs = speeds["Megalith"], speeds[best]
    cells = [f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}×"]
    cells += [f"{loss:.4f}" for loss in losses]
    print_row(cells + [f"{runs[name][0].peak_bytes / 2**20:,.0f}" for name in ("Megalith", best)])


if __name__ == "__main__":
    main()
