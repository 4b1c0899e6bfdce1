"""The start of a run on a million chats: the first beside `datasets.map`, and the second."""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
from runs import RunFailed, print_row
from transformers import AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# So small that its step and its memory are nothing beside the data's.
TINY = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --micro-batch-size 1 --device cpu"
TRIAL_ROWS = 20_000


def write_chats(source: Path, path: Path, count: int) -> None:
    """Of GSM8K's questions and answers. One chat in five has two of them."""
    pairs = [json.loads(line) for line in source.read_text().splitlines()]
    pick = random.Random(0)
    with path.open("w") as lines:
        for i in range(count):
            messages = [
                {"role": role, "content": pair[key]}
                for pair in pick.choices(pairs, k=1 + (i % 5 == 0))
                for role, key in [("user", "question"), ("assistant", "answer")]
            ]
            lines.write(json.dumps({"id": i, "messages": messages}) + "\n")


def first_step(command: list[str]) -> tuple[float, int]:
    """Seconds from launch to exit, and the most private memory that was seen, in bytes."""
    start, most = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            _, _, after = Path(f"/proc/{run.pid}/status").read_text().partition("RssAnon:")
            most = max(most, int(after.split()[0]) << 10 if after else 0)
            time.sleep(0.005)
    if run.returncode != 0:
        raise RunFailed(" ".join(command))
    return time.perf_counter() - start, most


def map_seconds(rows: datasets.Dataset, tokenizer: Any, processes: int | None) -> float:
    """It finds the ids alone, and not which of them count."""

    def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}

    os.environ["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
    start = time.perf_counter()
    rows.map(tokenize, batched=True, num_proc=processes, remove_columns=rows.column_names)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="its train.jsonl")
    parser.add_argument("--chats", type=int, default=1_000_000)
    parser.add_argument("--chat-template", type=Path, help="in place of the tokenizer's")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    datasets.disable_progress_bars()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        if args.chat_template:
            tokenizer.chat_template = args.chat_template.read_text()
        tokenizer.save_pretrained(folder / "tokenizer")
        path = folder / "chats.jsonl"
        write_chats(args.gsm8k, path, args.chats)
        print(f"{args.chats:,} chats, {path.stat().st_size / 1e6:.0f} MB, {cores} cores")

        command = [str(args.build / "megalith"), "train", *TINY.split(), "--exit-interval", "1"]
        command += ["--data-path", str(path), "--data-cache-path", f"{folder}/cache", "--no-save"]
        command += ["--tokenizer-model", f"{folder}/tokenizer", "--threads", str(cores)]
        starts = [first_step(command) for _ in range(2)]

        rows = datasets.load_dataset("json", data_files=str(path), cache_dir=name)["train"]
        trial = rows.select(range(min(TRIAL_ROWS, len(rows))))
        best = min([cores, None], key=lambda processes: map_seconds(trial, tokenizer, processes))
        peer = map_seconds(rows, tokenizer, best)

    print_row(["", "Seconds", "Private memory"], is_heading=True)
    for label, (seconds, private) in zip(["First start", "Second start"], starts, strict=True):
        print_row([label, f"{seconds:.2f}", f"{private / 2**20:.0f} MiB"])
    print_row([f"datasets.map, num_proc={best}", f"{peer:.1f}", ""])
    print(f"The first start is {peer / starts[0][0]:.1f} times as fast as the map alone.")


if __name__ == "__main__":
    main()
