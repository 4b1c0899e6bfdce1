"""LoRA with Megalith and with PEFT, in turns: the same model, adapter start and packed batch."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from runs import measure, print_row
from shapes import SHAPES, WARM_UP_STEPS
from transformers import AutoConfig, AutoModelForCausalLM

RATE = 2e-4
LENGTH = 1024
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    # The places that each example takes. Together they fill one row, which every step trains on.
    places: list[int]
    timed_steps: int


PACKED = [310, 250, 190, 154, 120]
JOBS = {
    "smollm2": Job(SHAPES["smollm2"].transformers_config(), PACKED, SHAPES["smollm2"].steps),
    # On a CPU, transformers lets Gated DeltaNet's state leak from one packed example to the next.
    "qwen3.5-0.8b": Job(QWEN3_5, [LENGTH], 2),
    "gemma3-270m": Job(GEMMA3, PACKED, 3),
}
factory: Any = AutoModelForCausalLM


def prepare(job: Job, folder: Path, targets: list[str]) -> None:
    factory.from_config(AutoConfig.for_model(**job.config)).save_pretrained(folder / "base")
    modules = targets[0] if targets == ["all-linear"] else targets
    config = LoraConfig(r=16, lora_alpha=32, target_modules=modules, task_type="CAUSAL_LM")
    base = factory.from_pretrained(folder / "base")
    get_peft_model(base, config).save_pretrained(str(folder / "adapter"))
    with (folder / "examples.jsonl").open("w") as file:
        for places in job.places:
            ids = random.Random(places).choices(range(job.config["vocab_size"]), k=places + 1)
            prompt = places // 3
            labels = [-100] * prompt + ids[prompt:]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)


def train_with_peft(job: Job, folder: Path, metrics_file: Path) -> None:
    base = factory.from_pretrained(folder / "base", attn_implementation="sdpa")
    model: Any = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, weight_decay=0, fused=True)
    examples = [json.loads(line) for line in (folder / "examples.jsonl").read_text().splitlines()]
    tokens = torch.tensor([[id_ for each in examples for id_ in each["input_ids"][:-1]]])
    labels = torch.tensor([id_ for each in examples for id_ in each["labels"][1:]])
    # Where the positions start again, transformers keeps attention inside each example.
    positions = torch.cat([torch.arange(places) for places in job.places])[None]
    with metrics_file.open("w") as metrics:
        for _ in range(WARM_UP_STEPS + job.timed_steps):
            start = time.perf_counter()
            logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits[0]
            loss: Any = torch.nn.functional.cross_entropy(logits, labels)
            del logits
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            row = {"loss": loss.item(), "seconds": time.perf_counter() - start}
            print(json.dumps(row), file=metrics, flush=True)


def compare(folder: Path, args: argparse.Namespace) -> None:
    steps = WARM_UP_STEPS + JOBS[args.model].timed_steps
    flags = f"""--load {folder}/adapter --train-data-path {folder}/examples.jsonl --device cpu
        --seq-length {LENGTH} --global-batch-size 1 --train-iters {steps} --lr {RATE}
        --lr-decay-style constant --lr-warmup-iters 0 --weight-decay 0 --clip-grad 1 --no-save"""
    commands = [
        [str(args.build / "megalith"), "train", *flags.split()],
        [sys.executable, __file__, "--model", args.model, "--peer", str(folder)],
    ]
    threads = ["--threads", str(args.threads)]
    rounds = [[measure(command + threads) for command in commands] for _ in range(args.rounds)]
    sides = list(zip(*rounds, strict=True))
    speeds = [LENGTH / median(run.seconds for run in runs) for runs in sides]
    memory = [median(run.peak_bytes for run in runs) / 2**20 for runs in sides]
    apart = max(abs(a - b) for a, b in zip(*(runs[0].losses for runs in sides), strict=True))
    print(f"{args.threads} threads, medians of {args.rounds} rounds; losses within {apart:.1g}\n")
    print_row(["Adapters on", "Tokens/s", "PEFT", "Ratio", "MiB", "PEFT", "Ratio"], is_heading=True)
    cells = [", ".join(args.targets)]
    for ours, theirs in (speeds, memory):
        cells += [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}×"]
    print_row(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=JOBS, default="smollm2")
    parser.add_argument("--targets", nargs="+", default=["all-linear"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--metrics-file", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.peer:
        return train_with_peft(JOBS[args.model], args.peer, args.metrics_file)
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own: a child's peak memory counts from its parent's.
        context = torch.multiprocessing.get_context("spawn")
        preparation = context.Process(
            target=prepare, args=(JOBS[args.model], Path(folder), args.targets)
        )
        preparation.start()
        preparation.join()
        return compare(Path(folder), args)


if __name__ == "__main__":
    main()
