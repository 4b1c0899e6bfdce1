"""Tunes a real model on part of GSM8K with Megalith and with PEFT, and draws both held-out losses.

The two share a recipe and nothing else: each makes its own ids, order and adapter start.
"""

import argparse
import json
import math
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

TRAINED, HELD_OUT, INTERVAL, RATE = 64, 16, 8, 2e-4
Curve = dict[int, float]


def with_megalith(args: argparse.Namespace, lines: list[str]) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.jsonl").write_text("".join(lines[:TRAINED]))
        Path(folder, "valid.jsonl").write_text("".join(lines[TRAINED:]))
        data = f"""--load {args.model} --valid-data-path {folder}/valid.jsonl --seq-length 512
            --prompt-key question --completion-key answer --micro-batch-size 1"""
        recipe = f"""--train-data-path {folder}/train.jsonl --lora-rank 16 --epochs 1 --lr {RATE}
            --global-batch-size 1 --lr-decay-style cosine --lr-warmup-iters 0 --weight-decay 0
            --eval-interval {INTERVAL} --metrics-file {folder}/metrics"""
        program = args.build / "megalith"
        before = json.loads(subprocess.check_output([program, "eval", *data.split(), "--json"]))
        subprocess.run([program, "train", *data.split(), *recipe.split()], check=True)
        rows = [json.loads(line) for line in Path(folder, "metrics").read_text().splitlines()]
    after = {row["iteration"]: row["validation_loss"] for row in rows if "validation_loss" in row}
    return {0: before["loss"], **after}


def with_peft(name: str, lines: list[str], steps: int) -> Curve:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model: Any = get_peft_model(base, config)

    def encode(line: str) -> tuple[torch.Tensor, int]:
        """The ids, and how many at their end count."""
        row = json.loads(line)
        asked = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer(row["answer"]).input_ids, tokenizer.eos_token_id]
        return torch.tensor(prompt + answer), len(answer)

    def mean_loss(examples: list[tuple[torch.Tensor, int]]) -> float:
        total, counted = 0.0, sum(count for _, count in examples)
        for ids, count in examples:
            logits = model(ids[None, :-1], logits_to_keep=count).logits[0]
            loss: Any = torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="sum")
            if torch.is_grad_enabled():
                (loss / counted).backward()
            total += loss.item() / counted
        return total

    train, held_out = list(map(encode, lines[:TRAINED])), list(map(encode, lines[TRAINED:]))
    random.Random(0).shuffle(train)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0)
    curve = {}
    for step in range(steps + 1):
        if step % INTERVAL == 0 or step == steps:
            with torch.no_grad():
                curve[step] = mean_loss(held_out)
        if step < steps:
            optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * step / steps)) / 2
            mean_loss(train[step::steps])
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return curve


def draw(curves: dict[str, Curve], title: str, path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "megalith"})
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    for (name, curve), style in zip(curves.items(), ("o-", "s--"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name, markersize=4)
    axes.set(title=title, xlabel="Step", ylabel="Held-out loss", xticks=list(curves["PEFT"]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--picture", type=Path, default=Path("docs/gsm8k.svg"))
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()

    lines = args.data.read_text().splitlines(keepends=True)[: TRAINED + HELD_OUT]
    ours = with_megalith(args, lines)
    curves = {"Megalith": ours, "PEFT": with_peft(args.model, lines, max(ours))}
    draw(curves, f"{args.model.split('/')[-1]} on GSM8K, LoRA of rank 16", args.picture)
    for name, curve in curves.items():
        print(f"{name}: " + ", ".join(f"{loss:.4f} at {step}" for step, loss in curve.items()))


if __name__ == "__main__":
    main()
