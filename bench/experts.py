"""A training step with 32 experts, beside transformers and beside a dense model as active."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from runs import KEEP_MEMORY, measure, print_row
from shapes import WARM_UP_STEPS

BATCH, LENGTH, STEPS = 2, 1024, WARM_UP_STEPS + 3
COMMON = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": LENGTH,
    "use_cache": False,
}
MIXTURE = COMMON | {"model_type": "mixtral", "num_local_experts": 32, "num_experts_per_tok": 4}
MIXTURE |= {"intermediate_size": 256}
DENSE = COMMON | {"model_type": "mistral", "intermediate_size": 4 * 256}


def run_peer(implementation: str, is_bf16: bool, metrics: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    auto: Any = AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(**MIXTURE), experts_implementation=implementation)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    with metrics.open("w") as file:
        for _ in range(STEPS):
            ids, began = torch.randint(8192, (BATCH, LENGTH)), time.monotonic()
            with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
                loss = model(ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps({"loss": loss.item(), "seconds": time.monotonic() - began}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--metrics-file", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        run_peer(args.peer, args.bf16, args.metrics_file)
        return

    flags = f"""train --mock-data --seq-length {LENGTH} --micro-batch-size {BATCH} --device cpu
        --train-iters {STEPS} --lr 1e-4 --model-config"""
    with tempfile.TemporaryDirectory() as scratch:
        commands = {}
        for name, config in (("Megalith", MIXTURE), ("Megalith, dense", DENSE)):
            (path := Path(scratch, f"{name}.json")).write_text(json.dumps(config))
            commands[name] = [str(args.build / "megalith"), *flags.split(), str(path)]
        for name in ("grouped_mm", "eager"):
            commands[name] = [*KEEP_MEMORY, sys.executable, __file__, "--peer", name]
        precision = ["--bf16"] if args.bf16 else []
        rounds = [
            {name: measure(command + precision) for name, command in commands.items()}
            for _ in range(args.rounds)
        ]
    seconds = {name: median(runs[name].seconds for runs in rounds) for name in commands}
    print_row(["Trainer", "Tokens/s", "Its time over Megalith's", "MiB"], is_heading=True)
    for name, step in seconds.items():
        speed, size = BATCH * LENGTH / step, rounds[0][name].peak_bytes / 2**20
        print_row([name, f"{speed:,.0f}", f"{step / seconds['Megalith']:.2f}", f"{size:,.0f}"])


if __name__ == "__main__":
    main()
