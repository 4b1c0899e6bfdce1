"""The work before a first step: starting, indexing ten billion tokens, and `preprocess`."""

import argparse
import json
import struct
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

GPT2 = "openai-community/gpt2"
QUICKSTART = """--num-layers 3 --hidden-size 96 --num-attention-heads 3 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --seq-length 128
    --micro-batch-size 8 --tokenizer-type bytes --train-iters 1700"""
TINY = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --vocab-size 64 --micro-batch-size 1"


def seconds_to_first_step(command: list[str]) -> float:
    start = time.perf_counter()
    once = [*command, "--device", "cpu", "--exit-interval", "1"]
    subprocess.run(once, check=True, capture_output=True)
    return time.perf_counter() - start


def write_corpus(prefix: Path, sequences: int, length: int) -> None:
    """In Megatron's format. The tokens are zeros, in a sparse file."""
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, sequences, sequences + 1))
        np.full(sequences, length, "<i4").tofile(index)
        (np.arange(sequences, dtype="<i8") * 2 * length).tofile(index)
        np.arange(sequences + 1, dtype="<i8").tofile(index)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(2 * sequences * length)


def preprocess(program: str, texts: list[str], copies: int, folder: Path) -> tuple[float, int]:
    """Its seconds from launch to exit, and its peak memory."""
    with (folder / "in.jsonl").open("w") as lines:
        lines.writelines(["".join(json.dumps({"text": text}) + "\n" for text in texts)] * copies)
    model = hf_hub_download(GPT2, "tokenizer.json")
    flags = ["--input", f"{folder}/in.jsonl", "--output-prefix", f"{folder}/out"]
    flags += ["--tokenizer-model", model]
    # A child of this process would start with its peak.
    command = ["/usr/bin/time", "-f", "%M", program, "preprocess", *flags]
    start = time.perf_counter()
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return time.perf_counter() - start, int(log.split()[-1]) * 1024


def compare_tokenizers(program: str, texts: list[str], folder: Path, rounds: int) -> None:
    peer = Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(preprocess(program, texts, 1, folder))
        start = time.perf_counter()
        peer.encode_batch_fast(texts)
        theirs.append(time.perf_counter() - start)
    size = sum(len(text.encode()) for text in texts) / 1e6
    speeds = size / median(seconds for seconds, _ in ours), size / median(theirs)
    print(f"preprocess of {size:.1f} MB: {speeds[0]:.1f} MB/s, and tokenizers {speeds[1]:.1f}")
    for copies in (1, 20, 200):
        seconds, peak = preprocess(program, texts, copies, folder)
        print(f"  {copies} copies: {size * copies / seconds:.0f} MB/s in {peak / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="some megabytes of prose, in paragraphs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    program = str(args.build / "megalith")

    def report(what: str, flags: list[str]) -> None:
        command = [program, "train", "--no-save", *flags]
        times = [seconds_to_first_step(command) for _ in range(args.rounds)]
        print(f"{what}: {median(times):.2f} s from launch to exit after one step")

    report("The quickstart model", ["--data-path", str(args.text), *QUICKSTART.split()])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder / "corpus", 10**7, 1000)
        epoch = f"--seq-length 2048 --train-iters {10**10 // 2048 - 1} --split 1,0,0"
        report("Ten billion tokens", ["--data-path", f"{name}/corpus", *f"{TINY} {epoch}".split()])
        texts = [text for text in args.text.read_text().split("\n\n") if text]
        compare_tokenizers(program, texts, folder, args.rounds)


if __name__ == "__main__":
    main()
