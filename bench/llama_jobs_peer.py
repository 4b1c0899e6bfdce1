"""gpu_jobs.py's jobs in PEFT and transformers: eager and then compiled, a line of JSON each."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import random_llama
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from random_llama import Workload
from shapes import WARM_UP_STEPS
from transformers import AttentionInterface, AutoModelForCausalLM, CompileConfig

factory: Any = AutoModelForCausalLM
Results = Iterator[dict[str, object]]


def timed(count: int, work: Callable[[], float]) -> tuple[float, float]:
    """The median seconds after the warm-up, and the first result. `work` waits for the device."""
    seconds, results = [], []
    for _ in range(WARM_UP_STEPS + count):
        start = time.perf_counter()
        results.append(work())
        seconds.append(time.perf_counter() - start)
    return median(seconds[WARM_UP_STEPS:]), results[0]


def attend_within(places: list[int]) -> str:
    """Each example gets the causal flash kernel, which a mask for the row would rule out."""
    interface: Any = AttentionInterface
    sdpa = interface()["sdpa"]

    def attend(module: Any, q: Any, k: Any, v: Any, _mask: None, **options: Any) -> Any:
        parts = zip(*(each.split(places, dim=2) for each in (q, k, v)), strict=True)
        return torch.cat([sdpa(module, *qkv, None, **options)[0] for qkv in parts], dim=1), None

    interface.register("packed", attend)
    return "packed"


def lora(work: Workload, folder: Path, device: str, backend: str) -> Results:
    shape, examples = work.shape, random_llama.examples(work)
    attention = attend_within(work.places)
    base = factory.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=device, attn_implementation=attention
    )
    rank = random_llama.RANK
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model: Any = get_peft_model(base, config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)

    def as_rows(ids: list[int]) -> Any:
        return torch.tensor(ids, device=device).view(shape.passes, shape.length)

    tokens = as_rows([id_ for each in examples for id_ in each["input_ids"][:-1]])
    labels = as_rows([id_ for each in examples for id_ in each["labels"][1:]])
    positions = torch.cat([torch.arange(n, device=device) for n in work.places])[None]
    counted = (labels[0] != -100).nonzero()[:, 0]  # The same in every row.

    def head(hidden: Any, wanted: Any) -> Any:
        logits = base.lm_head(hidden[counted]).float()
        return torch.nn.functional.cross_entropy(logits, wanted[counted]) / shape.passes

    loss_of: Callable[[Any, Any], Any] = head

    def step() -> float:
        total = torch.zeros((), device=device)
        for row, wanted in zip(tokens, labels, strict=True):
            with torch.autocast(device, torch.bfloat16):
                hidden = base.model(row[None], position_ids=positions).last_hidden_state
                loss = loss_of(hidden[0], wanted)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    for how in ("eager", "compiled"):
        if how == "compiled":  # Block by block, so that one compilation serves them all.
            for block in base.model.layers:
                block.compile(backend=backend)
            loss_of = torch.compile(head, backend=backend)
        with disable_input_dtype_casting(model):
            seconds, loss = timed(shape.steps, step)
        yield {"how": how, "tokens_per_second": shape.tokens / seconds, "first_loss": loss}


def decoding(work: Workload, folder: Path, device: str, backend: str) -> Results:
    model = factory.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    ids = torch.tensor([list(text.encode()) for text in random_llama.prompts(work)], device=device)
    options: dict[str, Any] = {
        "do_sample": True,
        "temperature": random_llama.TEMPERATURE,
        "top_p": random_llama.TOP_P,
        "top_k": 0,
        "max_new_tokens": work.new_tokens,
        "eos_token_id": None,
        "use_cache": True,
    }

    def generate() -> float:
        return float(model.generate(ids, **options).cpu()[:, work.prompt_tokens :].numel())

    for how in ("eager", "compiled"):
        if how == "compiled":  # On a GPU, with CUDA graphs.
            mode = "reduce-overhead" if device == "cuda" else "default"
            config: Any = CompileConfig(backend=backend, mode=mode)
            config._compile_all_devices = True
            options |= {"cache_implementation": "static", "compile_config": config}
        seconds, made = timed(1, generate)
        yield {"how": how, "tokens_per_second": made / seconds}


def main() -> None:
    jobs = {"lora": lora, "decoding": decoding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("size", choices=random_llama.WORKLOADS)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    # A rehearsal traces the model, and spares itself the making of kernels.
    backend = "eager" if args.size == "tiny" else "inductor"
    for result in jobs[args.job](
        random_llama.WORKLOADS[args.size], args.model, args.device, backend
    ):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
