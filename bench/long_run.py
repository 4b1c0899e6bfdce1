"""What a long run loses to its starts, to its saves and to deaths of its ranks."""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

SETS, LENGTH, BATCH = 1000, 4, 256
TINY = (
    f"--num-layers 1 --hidden-size 16 --vocab-size 64 --seq-length {LENGTH} --split 1 --device cpu"
)


def write_sets(folder: Path, samples: int) -> list[str]:
    """Returns the blend. A document is about as long as a sample, which is short to save disk."""
    draw, blend = np.random.default_rng(0), []
    weights = draw.uniform(0.2, 1.8, SETS)
    for number, share in enumerate(weights / weights.sum()):
        lengths = draw.integers(1, 2 * LENGTH, int(1.02 * share * samples), dtype=np.int32)
        offsets = 2 * (np.cumsum(lengths, dtype=np.int64) - lengths)
        sizes = np.array([len(lengths), len(lengths) + 1], dtype=np.uint64)
        arrays = (sizes, lengths, offsets, np.arange(len(lengths) + 1))
        header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x08"
        (folder / f"{number}s.idx").write_bytes(
            header + b"".join(each.tobytes() for each in arrays)
        )
        draw.integers(0, 64, lengths.sum(), dtype=np.uint16).tofile(folder / f"{number}s.bin")
        blend += [repr(float(share)), str(folder / f"{number}s")]
    os.sync()
    time.sleep(3)  # The timestamps of newer files are not trusted.
    return blend


def first_step(command: list[str]) -> str:
    began = time.monotonic()
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as run:
        log = "".join(itertools.takewhile(lambda line: "lm loss:" not in line, run.stderr or []))
        seconds = time.monotonic() - began
        private = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text())
        run.terminate()
        run.communicate()
    if not private:
        sys.exit(log)
    return f"{seconds:.2f} s and {int(private[0]) / 1024:.0f} MiB"


def megatrons_seconds(blend: list[str], samples: int, cache: Path) -> float:
    import torch

    # Its fused kernels name torch.jit.script on import, and PyTorch has dropped that.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from megatron.core.datasets.blended_megatron_dataset_builder import (
            BlendedMegatronDatasetBuilder,
        )
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=1234,
        sequence_length=LENGTH,
        blend=(blend[1::2], [float(weight) for weight in blend[::2]]),
        split="1,0,0",
        path_to_cache=str(cache),
        num_dataset_builder_threads=len(os.sched_getaffinity(0)),
        tokenizer=SimpleNamespace(eod=0, vocab_size=64, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    began = time.monotonic()
    BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()
    return time.monotonic() - began


def starts(program: str, folder: Path, has_peer: bool) -> None:
    for samples in (12_800_000, 128_000_000):
        (data := folder / str(samples)).mkdir()
        blend = write_sets(data, samples)
        flags = f"{TINY} --global-batch-size {BATCH} --train-samples {samples}"
        flags += f" --load {data}/run --save {data}/run"
        command = [program, "train", *flags.split(), "--data-path", *blend]
        print(
            f"{samples:,} samples: first start {first_step(command)}; second {first_step(command)}",
            flush=True,
        )
    if has_peer:
        print(f"megatron-core's builder: {megatrons_seconds(blend, samples, data / 'cache'):.1f} s")


def saves(program: str, folder: Path) -> None:
    flags = (
        "--num-layers 8 --hidden-size 1024 --mock-data --vocab-size 1024 --seq-length 64 "
        "--device cpu --micro-batch-size 4 --train-iters 40 --save-interval 8 --keep-last 1 "
        f"--save {folder}/run"
    )
    for layout in (
        "--threads 1",
        "--threads 1 --nproc-per-node 2 --zero-stage 3",
        "--threads 1 --no-async-save",
    ):
        shutil.rmtree(folder / "run", ignore_errors=True)
        log = subprocess.run(
            [program, "train", *f"{flags} {layout}".split()],
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        pauses = re.findall(r"pause of ([\d.]+) s", log) or re.findall(
            r"saved .* in ([\d.]+) s", log
        )
        size = sum(path.stat().st_size for path in (folder / "run/last").iterdir())
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        copies = []
        for _ in pauses:
            began = time.monotonic()
            np.copyto(target, source)
            copies.append(time.monotonic() - began)
        pause, copy = statistics.median(map(float, pauses)), statistics.median(copies)
        print(
            f"{layout}: {size / 1e9:.2f} GB, a pause of {pause:.3f} s, "
            f"{pause / copy:.2f} times a copy; all: {pauses}"
        )


def deaths(program: str, folder: Path, minutes: int) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import jobs, namespaces

    flags = (
        "--num-layers 6 --hidden-size 640 --mock-data --vocab-size 1024 --seq-length 64 --bf16 "
        "--device cpu --threads 1 --micro-batch-size 1 --global-batch-size 4 --zero-stage 1 "
        "--train-iters 100000 --save-interval 3 --keep-last 2 --max-restarts 1 "
        "--nnodes 2 --nproc-per-node 2 --master-addr 10.9.0.1"
    )
    draw, speeds = random.Random(0), []
    with namespaces.hosts_in(folder / "hosts", 2) as hosts, jobs.starter(folder) as start:
        for name, length, kills in (
            ("calm", max(1, minutes // 3), False),
            ("killed", minutes, True),
        ):
            own = f"{flags} --save {name} --metrics-file {name}.jsonl".split()
            nodes = [
                start([*host, program, "train", *own, "--node-rank", i])
                for i, host in enumerate(hosts)
            ]
            nodes[0].await_training()
            began = time.monotonic()
            for minute in range(length):
                time.sleep(max(0, began + 60 * minute + draw.uniform(20, 40) - time.monotonic()))
                if kills:
                    os.kill(draw.choice(draw.choice(nodes).ranks()), signal.SIGKILL)
            time.sleep(began + 60 * length - time.monotonic())
            steps = (
                json.loads((folder / f"{name}.jsonl").read_text().splitlines()[-1])["iteration"] - 1
            )
            for node in nodes:
                node.process.terminate()
            for node in nodes:
                node.end(143)
            speeds.append(steps / length)
            model = re.findall(r"model: (\S+) parameters", nodes[0].log)[0]
            print(
                f"{name}: {model} parameters, {steps} steps in {length} min, "
                f"{nodes[0].log.count('restart 1')} restarts",
                flush=True,
            )
    print(f"the killed run keeps {speeds[1] / speeds[0]:.1%} of the speed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["starts", "saves", "deaths"])
    parser.add_argument("--minutes", type=int, default=10, help="of deaths")
    parser.add_argument("--no-peer", action="store_true", help="leaves megatron-core out of starts")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    program = str(args.build.resolve() / "megalith")
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "deaths":
            deaths(program, Path(scratch), args.minutes)
        elif args.part == "starts":
            starts(program, Path(scratch), not args.no_peer)
        else:
            saves(program, Path(scratch))


if __name__ == "__main__":
    main()
