"""Generation with Megalith, transformers and llama.cpp in turns, and then with and without DMC."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from runs import print_row
from shapes import SHAPES
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = SHAPES["smollm2"]
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PROMPT, NEW = 512, 128  # As llama-bench has them: decoding starts from an empty cache.
CONTEXT, BATCH, LAST = 4096, 4, 96  # For DMC. The last tokens are decoded.
factory: Any = AutoModelForCausalLM

Rates = dict[str, Any]


def output_of(*words: object, text: str | None = None) -> Any:
    """The last line, which is JSON."""
    done = subprocess.run(list(map(str, words)), input=text, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{words[0]} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.split("\n")[-2])


def make_model() -> Any:
    """Under DMC, each head starts an entry at every id that 4 divides, and merges at the rest."""
    settings: dict[str, Any] = SHAPE.transformers_config()
    settings |= {"max_position_embeddings": CONTEXT, "use_cache": True, "eos_token_id": None}
    torch.manual_seed(0)
    model = factory.from_config(AutoConfig.for_model(**settings)).eval().requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = torch.where(torch.arange(SHAPE.vocab) % 4 > 0, 0.1, 0)
    head = SHAPE.width // SHAPE.heads
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        layer.self_attn.k_proj.weight[head - 1 :: head] = 1000 * torch.eye(SHAPE.width)[0]
    return model


def generate(args: argparse.Namespace, folder: Path, *words: object, text: str = "") -> Any:
    common = f"--device cpu --threads {args.threads} --ignore-eos --json --load".split()
    return output_of(args.build / "megalith", "generate", *common, folder, *words, text=text)


def megalith_rates(args: argparse.Namespace, folder: Path) -> Rates:
    ids = ",".join(map(str, range(PROMPT)))
    prompt = generate(args, folder, "--prompt-tokens", ids, "--max-new-tokens", 1)
    greedy = f"--prompt-tokens 1 --temperature 0 --max-new-tokens {NEW + 1}".split()
    decoding = generate(args, folder, *greedy)
    return {"prompt": prompt["prompt_tokens_per_second"], "decoding": decoding["tokens_per_second"]}


def transformers_rates(model: Any) -> Rates:
    def seconds(prompt: int, new: int) -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            model.generate(torch.arange(prompt)[None], do_sample=False, max_new_tokens=new)
        return time.perf_counter() - start

    seconds(1, 2)
    return {"prompt": PROMPT / seconds(PROMPT, 1), "decoding": NEW / seconds(1, NEW)}


def llama_rates(args: argparse.Namespace, folder: Path, kind: str) -> Rates:
    script = Path(__file__).with_name("llama_peer.py")
    sizes = f"--prompt {PROMPT} --new {NEW} --threads {args.threads}".split()
    rates: Rates = output_of(args.llama, script, "smollm2", kind, folder / "model.gguf", *sizes)
    if os.uname().machine == "x86_64" and "AVX2 = 1" not in rates["features"]:
        sys.exit(f"this llama.cpp is no fair peer: {rates['features']}")
    return rates


def compare_peers(args: argparse.Namespace, folder: Path, kind: str) -> None:
    model = factory.from_pretrained(folder, dtype=TYPES[kind])
    rounds, peaks = [], []
    for _ in range(args.rounds):
        peaks.append(output_of(args.build / "bandwidth", args.threads))
        ours = megalith_rates(args, folder)
        rounds.append([ours, transformers_rates(model), llama_rates(args, folder, kind)])
    for phase in ("prompt", "decoding"):
        speed, *peers = (
            median(rates[phase] for rates in side) for side in zip(*rounds, strict=True)
        )
        cells = [cell for peer in peers for cell in (f"{peer:,.1f}", f"{speed / peer:.2f}×")]
        # A token reads every weight once. Its reads of the cache are not counted.
        used, peak = speed * 2 * model.num_parameters() / 1e9, median(peaks)
        share = f"{used / peak:.0%} of {peak:.1f} GB/s" if phase == "decoding" else ""
        print_row([f"{kind}, {phase}", f"{speed:,.1f}", *cells, share])


def compare_dmc(args: argparse.Namespace, folder: Path) -> None:
    draw = random.Random(0)
    text = "\n".join("".join(draw.choices("abcd", k=CONTEXT - LAST)) for _ in range(BATCH))
    words = f"--tokenizer-type Bytes --prompt-file /dev/stdin --max-new-tokens {LAST}".split()
    print(f"\n{BATCH} sequences, decoding up to token {CONTEXT:,}\n")
    headings = ["Cache", "Compression", "MiB", "Prompt tokens/s", "Decoded tokens/s"]
    print_row(headings, is_heading=True)
    for name, flag in [("Ordinary", "--no-dmc"), ("DMC", "--dmc")]:
        last = generate(args, folder, *words, flag, text=text)
        size = [f"{last['cache_compression']:.2f}×", f"{last['cache_bytes'] / 2**20:.0f}"]
        prompt, decoded = last["prompt_tokens_per_second"], last["batch_tokens_per_second"]
        print_row([name, *size, f"{prompt:.0f}", f"{decoded:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, required=True, help="a Python that has llama_cpp")
    parser.add_argument("--types", nargs="*", choices=TYPES, default=list(TYPES))
    parser.add_argument("--no-dmc", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as root:
        for kind, dtype in TYPES.items():
            make_model().to(dtype).save_pretrained(Path(root, kind))
        os.sync()
        print(f"{args.threads} threads, medians of {args.rounds} rounds\n")
        headings = ["Case", "Tokens/s", "transformers", "Ratio", "llama.cpp", "Ratio", "Bandwidth"]
        print_row(headings, is_heading=True)
        for kind in args.types:
            compare_peers(args, Path(root, kind), kind)
        if not args.no_dmc:
            compare_dmc(args, Path(root, "bf16"))


if __name__ == "__main__":
    main()
