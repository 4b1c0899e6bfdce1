"""Rows in Python's memory, saved as the JSON Lines that the program reads."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

SPLIT_FLAGS = {
    "train": "train_data_path",
    "validation": "valid_data_path",
    "test": "test_data_path",
}
DATA_FLAGS = {"data_path", "prompt_file", *SPLIT_FLAGS.values()}


def plain(value: Any) -> object:
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's.
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a row holds a {type(value).__name__}; remove that column, or make it text")


def write_rows(rows: Iterable[object], folder: Path | None) -> Path:
    """The file is named by its contents, so a resumed run finds the same one."""
    if folder is None:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(cache, "megalith", "rows")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        written = Path(staging, "rows")
        with written.open("wb") as file:
            for row in rows:
                line = json.dumps(row, default=plain).encode() + b"\n"
                digest.update(line)
                file.write(line)
        path = folder / f"{digest.hexdigest()[:32]}.jsonl"
        if not path.exists():  # A run that is reading it would see a changed file.
            written.replace(path)
    return path


def save_rows(name: str, value: Any, folder: Path | None) -> dict[str, object]:
    """The flags for a data keyword. With no `folder`, rows go to the user's cache."""
    if isinstance(value, Mapping):  # Such as a DatasetDict.
        if name != "data_path" or folder or not value.keys() <= SPLIT_FLAGS.keys():
            raise TypeError(
                f"{name} got the splits or columns {list(value)}; give it one set of rows"
            )
        return {SPLIT_FLAGS[split]: write_rows(rows, None) for split, rows in value.items()}
    if hasattr(value, "iterrows"):  # A DataFrame iterates over its columns' names.
        value = value.to_dict("records")
    is_path = (str, os.PathLike, int, float)  # A list of paths may have weights.
    if value is None or isinstance(value, is_path):
        return {name: value}
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], Mapping):
        return {name: write_rows(value, folder)}
    return {
        name: [item if isinstance(item, is_path) else write_rows(item, folder) for item in value]
    }
