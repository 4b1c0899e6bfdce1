"""Starts either trainer, and reads back what it did."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from shapes import SHAPES, WARM_UP_STEPS


class RunFailed(Exception):
    pass


class OutOfTime(RunFailed):
    """The command ran under `timeout`, which ended it."""


TIMED_OUT = (124, 137)
# Before a peer's command, this has malloc keep what it frees, on huge pages. PyTorch otherwise
# takes page faults for its large tensors in every step. It costs about a tenth more memory.
MALLOC = ["mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1"]
KEEP_MEMORY = ["env", "GLIBC_TUNABLES=" + ":".join(f"glibc.malloc.{each}" for each in MALLOC)]


@dataclass(frozen=True)
class Run:
    peak_bytes: int  # Resident.
    rows: list[dict[str, float]]  # Of its metrics file.
    log: str

    @property
    def seconds(self) -> float:
        """The median step, after the warm-up."""
        return median([row["seconds"] for row in self.rows if "loss" in row][WARM_UP_STEPS:])

    @property
    def losses(self) -> list[float]:
        return [row["loss"] for row in self.rows if "loss" in row]

    @property
    def steps(self) -> int:
        return len(self.losses)


def megalith_command(folder: Path, name: str) -> list[str]:
    steps = str(WARM_UP_STEPS + SHAPES[name].steps)
    flags = [*SHAPES[name].megalith_flags(), "--train-iters", steps, "--log-interval", "1"]
    return [str(folder / "megalith"), "train", *flags]


def has_fast_bf16(folder: Path) -> bool:
    """Whether the processor multiplies in bf16. If not, PyTorch's bf16 step takes minutes."""
    version = subprocess.check_output([folder / "megalith", "--version"], text=True)
    return any(f"instruction set {name}" in version for name in ("AMX", "AVX3_BF16"))


def peer_command(name: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("torch_peer.py")), name]


def print_row(cells: list[str], is_heading: bool = False) -> None:
    rule = f"\n{'|---' * len(cells)}|" if is_heading else ""
    print(f"| {' | '.join(cells)} |{rule}", flush=True)


def measure(command: list[str], may_be_cut: bool = False) -> Run:
    """With `may_be_cut`, a run that is out of time counts if it got past the warm-up."""
    # These pin OpenBLAS to an old kernel on some machines, which would be unfair to the peer.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    with tempfile.TemporaryDirectory() as folder:
        metrics, log = Path(folder, "metrics.jsonl"), Path(folder, "log")
        with log.open("w") as output:
            full = [*command, "--metrics-file", str(metrics)]
            process = subprocess.Popen(full, stdout=output, stderr=output, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        text = log.read_text(errors="replace")
        lines = metrics.read_text().splitlines() if metrics.exists() else []
    if os.waitstatus_to_exitcode(status) in TIMED_OUT:
        if not may_be_cut or len(lines) <= WARM_UP_STEPS:
            raise OutOfTime
    elif status != 0:
        raise RunFailed(f"{' '.join(command)} failed:\n{text[-3000:]}")
    return Run(usage.ru_maxrss * 1024, [json.loads(line) for line in lines], text)
