"""Shows a run's log, with a progress bar in place of its step lines in a notebook."""

import html
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

STEP_LINE = re.compile(r" \[[^]]*\] iteration +\d+/ *(\d+) \|.* time left: ([^|]*) \|")
SHOWN = ("loss", "reward", "validation_loss", "validation_reward")


class Progress:
    def __init__(self) -> None:
        ipython = sys.modules.get("IPython")
        self._is_notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
        self._handle: Any = None
        self._latest: dict[str, Any] = {"iteration": 0}
        self._total, self._left, self._drawn_at = 0, "", 0.0

    def log(self, line: str) -> None:
        if self._is_notebook and (match := STEP_LINE.match(line)):
            self._total, self._left = int(match[1]), match[2]
        else:
            sys.stderr.write(line)

    def add(self, row: Mapping[str, Any]) -> None:
        self._latest |= row
        if time.monotonic() > self._drawn_at + 0.5:
            self.draw()

    def draw(self) -> None:
        if not self._total:
            return
        step = self._latest["iteration"]
        parts = [f"step {step}/{self._total}"]
        parts += [
            f"{name} {value:.4f}" for name in SHOWN if (value := self._latest.get(name)) is not None
        ]
        text = " | ".join([*parts, f"{self._left} left"])
        bar = f'<progress value="{step}" max="{self._total}"></progress> {html.escape(text)}'
        bundle = {"text/html": bar, "text/plain": text}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            display = sys.modules["IPython.display"].display
            self._handle = display(bundle, raw=True, display_id=True)
        self._drawn_at = time.monotonic()
