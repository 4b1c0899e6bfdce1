"""Compiles many source files as one, so that their headers and templates are worked through once.

Files that cannot share a batch, as when two have a private name in common, are found from the
compiler's errors and set apart. So no file needs to be written with batches in mind.

As a program, this is a compiler launcher for the batches of a CMake unity build.
"""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

Result = subprocess.CompletedProcess[str]

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@functools.cache
def includes(path: Path) -> list[Path]:
    names = [name.decode() for name in INCLUDE.findall(path.read_bytes())]
    folders = [path.parent, ROOT / "src", ROOT / "tests"]
    return [folder / name for name in names for folder in folders if (folder / name).is_file()]


def read_by(source: Path) -> list[Path]:
    """The file and the project's headers that it includes, however deeply."""
    read = [source.resolve()]
    for path in read:
        read += [header for header in includes(path) if header not in read]
    return read


def run(command: list[str]) -> Result:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def write_batch(path: Path, files: list[Path], model: str) -> None:
    """The files come after the <headers> that the text `model` includes."""
    names = [*dict.fromkeys(re.findall(r"#include (<.+>)", model)), *(f'"{f}"' for f in files)]
    path.write_text("".join(f"#include {name}  // NOLINT\n" for name in names))


def to_blame(files: list[Path], errors: str) -> list[Path]:
    """Some of the files, and never all."""

    def places(words: str) -> list[Path]:
        found = re.findall(rf"^(\S+?):\d+:\d+: +(?:{words})", errors, re.MULTILINE)
        return [Path(name).resolve() for name in found]

    took_the_name = places("note: .*(?:candidate|previous)")
    broken = places("error:|required from here")
    for suspects in (
        [file for file in files if file.resolve() in took_the_name],  # One may break many.
        [file for file in files if set(broken[:1]) & set(read_by(file))],
        [file for file in files if file.resolve() in broken],
    ):
        if 0 < len(suspects) < len(files):
            return suspects
    return files[: len(files) // 2]


def in_batches(
    files: list[Path], attempt: Callable[[list[Path]], Result], compiled: Callable[[Result], bool]
) -> Iterator[tuple[list[Path], Result]]:
    """Parts the files until each part compiles or is one file, and yields each with its result."""
    while files:
        part = files
        while not compiled(result := attempt(part)) and len(part) > 1:
            blamed = to_blame(part, result.stdout)
            part = [file for file in part if file not in blamed]
        yield part, result
        files = [file for file in files if file not in part]


def compile_batch(command: list[str]) -> int:
    """`command` has -c, -o and -MF, each with its file."""
    source, output, depends = (command[command.index(flag) + 1] for flag in ("-c", "-o", "-MF"))
    model = Path(source).read_text()
    # Relative, so that checkouts in different folders share one cache.
    files = [Path(os.path.relpath(name)) for name in re.findall(r'#include "(.+)"', model)]

    def part_of(part: list[Path]) -> str:
        return f"{output}.{files.index(part[0])}"

    def attempt(part: list[Path]) -> Result:
        stem = part_of(part)
        write_batch(Path(f"{stem}.cc"), part, model)
        renamed = {"-c": f"{stem}.cc", "-o": f"{stem}.o", "-MF": f"{stem}.d"}
        words = [
            renamed.get(flag, word) for flag, word in zip(["", *command], command, strict=False)
        ]
        return run([*words, "-iquote", "."])

    stems = []
    for part, result in in_batches(files, attempt, lambda result: result.returncode == 0):
        print(result.stdout, end="")
        if result.returncode != 0:
            return result.returncode
        stems.append(part_of(part))
    Path(depends).write_text("".join(Path(f"{stem}.d").read_text() for stem in stems))
    if len(stems) == 1:
        os.replace(f"{stems[0]}.o", output)
        return 0
    return subprocess.call(["ld", "-r", "-o", output, *(f"{stem}.o" for stem in stems)])


if __name__ == "__main__":
    if any("/Unity/" in word for word in sys.argv):
        sys.exit(compile_batch(sys.argv[1:]))
    os.execvp(sys.argv[1], sys.argv[1:])
