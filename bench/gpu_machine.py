"""The machine that gpu_check.py runs on: its cards, NVIDIA's libraries and the time left."""

import ctypes
import importlib.util
import os
import time
from pathlib import Path

from runs import OutOfTime

TOP = Path(__file__).resolve().parent.parent
SECONDS = 460  # For everything. A step that would pass this is cut short.


class Skipped(Exception):
    pass


def pip_libraries(folder: Path | None) -> list[Path]:
    """The lib folders of NVIDIA's wheels: under `folder`, or else in this Python's packages."""
    found = importlib.util.find_spec("nvidia")
    roots = [folder] if folder else list(found.submodule_search_locations or []) if found else []
    names = ("libcublasLt.so.13", "libcudnn.so.9", "libnvrtc.so.13", "libnccl.so.2")
    return sorted({path.parent for root in roots for n in names for path in Path(root).rglob(n)})


def visible_cards() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[: count.value] if chosen else [str(i) for i in range(count.value)]


def require(*modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            raise Skipped(f"this Python has no {module}")


class Machine:
    def __init__(self, rehearse: bool, nvidia: list[Path]) -> None:
        self.rehearse = rehearse
        self.device = "cpu" if rehearse else "cuda"
        self.cards = [] if rehearse else visible_cards()
        self.deadline = time.monotonic() + SECONDS
        # For our programs only: PyTorch must keep its own C++ and OpenMP libraries.
        folders = [TOP / "lib", *nvidia, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
        self.libraries = ["env", "LD_LIBRARY_PATH=" + ":".join(str(f) for f in folders if f)]

    def within(self, seconds: float) -> list[str]:
        left = self.deadline - time.monotonic()
        if left < 5:
            raise OutOfTime
        return ["timeout", "--verbose", "--kill-after=3", str(int(min(seconds, left)))]

    def ours(self, seconds: float, *wrapper: str, cards: int = 1) -> list[str]:
        visible = "CUDA_VISIBLE_DEVICES=" + ",".join(self.cards[:cards])
        return [*self.within(seconds), *self.libraries, visible, *wrapper]

    def megalith(self, seconds: float, cards: int = 1) -> list[str]:
        return [*self.ours(seconds, cards=cards), str(TOP / "bin/megalith")]
