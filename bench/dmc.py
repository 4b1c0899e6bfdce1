"""Retrofits SmolLM2-135M for Dynamic Memory Compression, beside the same training without it."""

import argparse
import json
import math
import subprocess
from pathlib import Path
from statistics import mean, median
from typing import Any

from runs import print_row

MODEL, LENGTH, STEPS, RATIO = "HuggingFaceTB/SmolLM2-135M", 512, 1000, 2.05
HELD_OUT = 80_000  # Characters, from the end of the text.


class Folder:
    """Runs that have finished there are not repeated."""

    def __init__(self, program: Path, path: Path) -> None:
        self.program, self.path = program.resolve(), path

    def run(self, words: str, *more: str) -> list[Any]:
        command = [str(self.program), *words.split(), *more, "--json"]
        lines = subprocess.check_output(command, cwd=self.path, text=True).splitlines()
        return [json.loads(line) for line in lines]

    def train(self, name: str, flags: str, model: str = MODEL) -> list[Any]:
        job = f"""train --pretrained-checkpoint {model} --load {name} --save {name} --bf16
            --train-data-path train.txt --seq-length {LENGTH} --global-batch-size 1 --keep-last 1
            --train-iters {STEPS} --save-interval 250 --metrics-file {name}.jsonl {flags}"""
        self.run(job)
        return [json.loads(line) for line in (self.path / f"{name}.jsonl").read_text().splitlines()]

    def score(self, model: str) -> Any:
        return self.run(f"eval --load {model} --bf16 --data-path held.txt --seq-length {LENGTH}")[0]

    def with_window(self, model: str, window: int, name: str) -> str:
        """Mistral is Llama with a sliding window."""
        path = self.path / name / "config.json"
        if not path.exists():
            self.run(f"convert --load {model} --save {name}")
        config = json.loads(path.read_text()) | {"model_type": "mistral", "sliding_window": window}
        path.write_text(json.dumps(config))
        return name


def decoding(folder: Folder, held_out: str, rounds: int) -> None:
    prompts = [held_out[at : at + 1500] for at in range(0, 16 * 1500, 1500)]
    (folder.path / "prompts.json").write_text(json.dumps(prompts))
    job = """generate --bf16 --prompt-file prompts.json --batch-size 16 --max-new-tokens 96
        --ignore-eos --load"""
    runs = [{name: folder.run(job, name)[-1] for name in ("plain", "dmc")} for _ in range(rounds)]
    print_row(["Model", "Cache of 16 sequences", "Decoding, tokens/s"], is_heading=True)
    for name, last in runs[0].items():
        speed = median(each[name]["batch_tokens_per_second"] for each in runs)
        print_row([name, f"{last['cache_bytes'] / 2**20:.0f} MiB", f"{speed:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="of three million characters or more")
    parser.add_argument("--folder", type=Path, default=Path("build/dmc"), help="keeps the runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    folder, text = Folder(args.build / "megalith", args.folder), args.text.read_text()
    if not args.folder.exists():
        args.folder.mkdir(parents=True)
        (args.folder / "train.txt").write_text(text[:-HELD_OUT])
        (args.folder / "held.txt").write_text(text[-HELD_OUT:])

    curve = folder.train("dmc", f"--dmc-retrofit {RATIO}")
    rates = [row["learning_rate"] for row in curve]
    recipe = f"""--lr {max(rates)} --lr-warmup-iters {rates.index(max(rates))} --min-lr-ratio 0.1
        --lr-decay-style WSD --lr-wsd-decay-style cosine --adam-beta2 0.95 --weight-decay 0.1
        --lr-wsd-decay-iters {sum(row["dmc_stage"] == 3 for row in curve)}"""
    plain = folder.train("plain", recipe)
    print_row(["Steps", "Target", "Compression", "Loss", "Loss without DMC"], is_heading=True)
    for end in range(100, STEPS + 1, 100):
        columns = [
            (curve, "dmc_target"),
            (curve, "cache_compression"),
            (curve, "loss"),
            (plain, "loss"),
        ]
        means = [mean(row[field] for row in rows[end - 100 : end]) for rows, field in columns]
        print_row([f"{end - 99} to {end}", *(f"{each:.2f}" for each in means)])

    ours = folder.score("dmc")
    window = math.ceil(LENGTH / ours["cache_compression"])
    folder.train("windowed", recipe, folder.with_window(MODEL, window, "base-window"))
    print(f"\nThe cache is compressed {ours['cache_compression']:.2f} times.\n")
    print_row(["Model", "Held-out perplexity"], is_heading=True)
    print_row(["DMC", f"{ours['perplexity']:.2f}"])
    others = {
        "Trained without DMC": "plain",
        f"That, with a window of {window}": folder.with_window("plain", window, "plain-window"),
        "Trained with that window": "windowed",
        "Untrained": MODEL,
    }
    for title, model in others.items():
        print_row([title, f"{folder.score(model)['perplexity']:.2f}"])
    print()
    decoding(folder, text[-HELD_OUT:], args.rounds)


if __name__ == "__main__":
    main()
