"""What `trace` adds to the time of an empty program, and to importing torch and loading GPT-2."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

LOAD = "import sys, torch, transformers; transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1])"


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def compare(trace: list[str], command: list[str], rounds: int) -> tuple[float, float]:
    """Medians of alternating runs, plain and traced, after one to warm the caches."""
    seconds(command)
    pairs = [(seconds(command), seconds([*trace, "--", *command])) for _ in range(rounds)]
    plain, traced = map(statistics.median, zip(*pairs, strict=True))
    return plain, traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    files = ["config.json", "model.safetensors"]
    model = str(snapshot_download("openai-community/gpt2", allow_patterns=files))
    with tempfile.TemporaryDirectory() as folder:
        trace = [str(args.build / "megalith"), "trace", "--output", f"{folder}/trace.json"]
        plain, traced = compare(trace, ["true"], 21)
        print(f"An empty program: {1000 * (traced - plain):.0f} ms more")
        plain, traced = compare([*trace, "--volume", model], [sys.executable, "-c", LOAD, model], 7)
        print(f"torch and GPT-2: {traced:.2f} s against {plain:.2f} s, {traced / plain:.2f}x")


if __name__ == "__main__":
    main()
