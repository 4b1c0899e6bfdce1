"""Follows a metrics file while a run writes it."""

import json
from pathlib import Path
from typing import Any


class MetricsFollower:
    """A resumed run cuts the file back to its checkpoint. The rows after the cut are new again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._hashes: list[int] = []  # Of each line so far.
        self._end, self._tail = 0, b""  # Where those end, and their last bytes.

    def read(self) -> list[dict[str, Any]]:
        """The rows that are new since the last call."""
        if not self._path.is_file():
            return []
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._tail))
            was_cut = file.read(len(self._tail)) != self._tail
            if was_cut:
                self._end, self._tail = file.seek(0), b""
            lines = [line for line in file if line.endswith(b"\n")]
        self._end += sum(map(len, lines))
        # The last step's time makes this unlike what a second attempt would write.
        self._tail = (self._tail + b"".join(lines[-4:]))[-4096:]
        if was_cut:
            pairs = enumerate(zip(self._hashes, map(hash, lines), strict=False))
            same = next(
                (i for i, (old, new) in pairs if old != new), min(len(self._hashes), len(lines))
            )
            self._hashes, lines = self._hashes[:same], lines[same:]
        self._hashes += map(hash, lines)
        return [json.loads(line) for line in lines]
