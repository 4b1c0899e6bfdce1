"""The peer: transformers with SDPA and fused AdamW, doing the same work as a Megalith step.

Writes each step's seconds as JSON Lines, as `megalith train --metrics-file` does. Under torchrun it
is DistributedDataParallel over Gloo, and the ranks share a step's passes.
"""

import argparse
import json
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from shapes import SHAPES, WARM_UP_STEPS
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--metrics-file", type=Path, required=True)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    torch.set_num_threads(args.threads)

    settings: dict[str, Any] = shape.transformers_config()
    factory: Any = AutoModelForCausalLM
    # While compiling, transformers gives "sdpa" a dense mask, which rules out the flash kernel.
    # Under a name of its own the same function gets no mask, and is causal.
    attention = "sdpa"
    if args.compile:
        interface: Any = AttentionInterface
        interface.register(attention := "causal", interface()["sdpa"])
    with torch.device(args.device):
        model = factory.from_config(AutoConfig.for_model(**settings), attn_implementation=attention)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    passes = shape.passes // int(os.environ.get("WORLD_SIZE", 1))
    if passes < shape.passes:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    no_sync = getattr(model, "no_sync", nullcontext)

    def loss_of(tokens: torch.Tensor) -> Any:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
            return model(input_ids=tokens, labels=tokens).loss / passes

    forward = torch.compile(loss_of) if args.compile else loss_of
    size = (passes, shape.batch, shape.length)
    with open(
        args.metrics_file if os.environ.get("RANK", "0") == "0" else os.devnull, "w"
    ) as metrics:
        for _ in range(WARM_UP_STEPS + shape.steps):
            start = time.perf_counter()
            total = torch.zeros((), device=args.device)
            for done, tokens in enumerate(torch.randint(shape.vocab, size, device=args.device), 1):
                with no_sync() if done < passes else nullcontext():
                    loss = forward(tokens.clone())
                    loss.backward()
                total += loss.detach()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            row = {"loss": total.item(), "seconds": time.perf_counter() - start}
            print(json.dumps(row), file=metrics, flush=True)


if __name__ == "__main__":
    main()
