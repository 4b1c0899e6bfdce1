"""Whether a long run leaks, whether kills lose a checkpoint, and whether damage is noticed."""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import print_row

MODEL = "--num-layers 2 --hidden-size 64 --seq-length 64 --micro-batch-size 2 --threads 1"
RUN = "--data-path book.txt --eval-interval 20 --eval-iters 1 --keep-last 2 --device cpu"


class Run:
    """A job that its one command both starts and resumes."""

    def __init__(self, program: Path, folder: Path, flags: str) -> None:
        folder.mkdir()
        words = random.Random(0).choices(["mill", "river", "heron", "clock", "rain"], k=50_000)
        (folder / "book.txt").write_text(" ".join(words))
        self.folder, self.saves, self.metrics = folder, folder / "run", folder / "metrics.jsonl"
        own = "--load run --save run --metrics-file metrics.jsonl"
        self.command = [str(program), "train", *f"{MODEL} {RUN} {own} {flags}".split()]

    def start(self, *flags: str) -> "subprocess.Popen[bytes]":
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen(
                [*self.command, *flags], cwd=self.folder, stdout=log, stderr=log
            )

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    @property
    def latest(self) -> int:
        pointer = self.saves / "latest_checkpointed_iteration.txt"
        return int(pointer.read_text()) if pointer.exists() else 0

    def files(self, pattern: str = "*") -> dict[Path, bytes]:
        folder = self.saves / f"iter_{self.latest:07}"
        return {path: path.read_bytes() for path in sorted(folder.glob(pattern))}


def leaks(run: Run, steps: int) -> list[str]:
    """The most memory and files that the job's processes held, in each quarter of the run."""
    memory, files = [0] * 4, [0] * 4
    process = run.start("--train-iters", str(steps))
    while process.poll() is None:
        quarter = min(3, 4 * run.latest // steps)
        try:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            folders = [Path(f"/proc/{pid}") for pid in [process.pid, *children]]
            status = "".join((folder / "status").read_text() for folder in folders)
            held = sum(len(list((folder / "fd").iterdir())) for folder in folders)
        except OSError:
            continue  # It is ending.
        resident = sum(map(int, re.findall(r"RssAnon:\s*(\d+)", status)))
        memory[quarter], files[quarter] = max(memory[quarter], resident), max(files[quarter], held)
        time.sleep(0.002)
    if process.returncode != 0:
        sys.exit(run.log)
    if memory[3] > memory[1] + 1024 or files[3] > files[1] + 4:  # A save holds a few for a moment.
        sys.exit(f"it grows, in KiB {memory} and in files {files}")
    return [
        f"{kib / 1024:.1f} MiB, {count} files" for kib, count in zip(memory, files, strict=True)
    ]


def kills(run: Run, alone: Run, count: int) -> str:
    draw, in_saves = random.Random(1), 0
    for kill in range(count):
        before, process = run.latest, run.start()
        # One in four falls around the start-up, and the others once the run is saving again.
        while kill % 4 and run.latest == before and process.poll() is None:
            time.sleep(0.001)
        time.sleep(draw.uniform(0, 0.1))
        process.kill()
        if process.wait() != -9 or run.latest < before:
            sys.exit(f"iteration {before} was lost:\n{run.log}")
        in_saves += any(run.saves.glob(".megalith-saving*"))
    if not in_saves:
        sys.exit("no kill fell in a save, so this shows nothing; try more")
    end = str(run.latest + 1)
    if any(each.start("--exit-interval", end).wait() != 0 for each in (run, alone)):
        sys.exit(run.log + alone.log)
    ours, theirs = (list(each.files("*.safetensors").values()) for each in (run, alone))
    if not ours or ours != theirs:
        sys.exit("the killed run ended with other bits than one that was left alone")
    return f"{count} kills, {in_saves} of them in a save: the same bits at iteration {end}"


def flips(run: Run, count: int) -> str:
    draw, files = random.Random(2), run.files()
    for path, whole in files.items():
        for bit in draw.sample(range(8 * len(whole)), count):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            # A run in its own folder would go back to the checkpoint before.
            if (
                run.start("--load", str(path.parent), "--exit-interval", "1").wait() != 2
                or path.name not in run.log
            ):
                sys.exit(f"bit {bit} of {path.name} went unnoticed:\n{run.log}")
        path.write_bytes(whole)
    return f"{count} flipped bits in each of {len(files)} files: all refused, with the file's name"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--flips", type=int, default=25, help="in each file")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    program = args.build.resolve() / "megalith"

    with tempfile.TemporaryDirectory() as scratch:
        print_row([f"{args.steps:,} steps", "First quarter", "Second", "Third", "Last"], True)
        layouts = {"One rank": "", "Two, ZeRO 3": "--nproc-per-node 2 --zero-stage 3"}
        for name, flags in layouts.items():
            run = Run(program, Path(scratch, name), f"--save-interval 10 {flags}")
            print_row([name, *leaks(run, args.steps)])
        endless = "--train-iters 1000000"
        run = Run(program, Path(scratch, "killed"), f"{endless} --save-interval 1")
        print("", kills(run, Run(program, Path(scratch, "alone"), endless), args.kills), sep="\n")
        print(flips(run, args.flips))


if __name__ == "__main__":
    main()
