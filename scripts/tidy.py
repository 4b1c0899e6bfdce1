"""Runs clang-tidy in parallel batches, and skips each file that has passed with the same content.

Most of the time goes on matching the checks against library headers, which a batch does once.

A pass is keyed by the file, the project's headers that it includes, its compiler flags, the checks
and the system's versions. No absolute path enters the key, so every clone shares the results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from batches import ROOT, Result, in_batches, read_by, run, write_batch

BATCH_SIZE = 40
TIDY = ["clang-tidy", "--quiet", "--config-file=.clang-tidy"]
# The first spares the bodies of library templates that nothing uses.
FLAGS = ["-fdelayed-template-parsing", "-ferror-limit=0", "-w", "-DMEGALITH_FEW_TARGETS"]
# What clang-format leaves at the start of a line: a type or an alias; a function or a variable.
DECLARED = re.compile(
    r"^(?:(?:class|struct|enum class|using) (\w+) [{:=f]"
    r"|(?!using)\w[^(={;\n]*[ &*](\w+)(?:[({;\[]| =))",
    re.MULTILINE,
)
PRIVATE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Setting:
    """What a compiler's command says about how a file is read."""

    flags: tuple[str, ...]
    precompiled: str  # The text of the precompiled header.

    @classmethod
    def of(cls, command: str) -> "Setting":
        words = re.sub(r" -(isystem|include) ", r" -\1", command)
        flags = [w for w in shlex.split(words) if w.startswith(("-D", "-I", "-isystem", "-std="))]
        header = re.search(r" -include(\S+)", words)
        return cls(tuple(flags), Path(header[1]).read_text() if header else "")


def key_of(source: Path, context: str) -> str:
    digest = hashlib.sha256(context.encode())
    for path in read_by(source):
        digest.update(bytes(path.relative_to(ROOT)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def settings_of(sources: list[Path], build: Path) -> list[tuple[Path, Setting]]:
    """Each way in which each file is compiled. One that this build leaves out borrows a way."""
    entries = json.loads((build / "compile_commands.json").read_text())
    known = [(Path(entry["file"]).resolve(), Setting.of(entry["command"])) for entry in entries]
    found = []
    for source in sources:
        path = source.resolve()
        nearest = max(known, key=lambda other: len(os.path.commonpath([other[0], path])))[0]
        found += [(source, setting) for file, setting in known if file == nearest]
    return found


@dataclass(frozen=True)
class Names:
    """Roughly what a file declares and sees. A miss only costs a second try."""

    private: set[str]
    seen: set[str]

    def clash(self, other: "Names") -> bool:
        return bool(self.private & other.seen or other.private & self.seen)


@functools.cache
def names_of(source: Path) -> Names:
    def declared(texts: list[str]) -> set[str]:
        return {kind or thing for kind, thing in DECLARED.findall("\n".join(texts))}

    return Names(
        private=declared(PRIVATE.findall(source.read_text())),
        seen=declared([path.read_text() for path in read_by(source)]),
    )


def batches_of(files: list[Path]) -> list[list[Path]]:
    """A file that defines a macro may be configuring a header, and so goes alone."""
    alone = [file for file in files if re.search(rb"^#define", file.read_bytes(), re.MULTILINE)]
    batches: list[list[Path]] = []
    for file in (file for file in files if file not in alone):
        for batch in batches:
            clash = any(names_of(file).clash(names_of(other)) for other in batch)
            if len(batch) < BATCH_SIZE and not clash:
                batch.append(file)
                break
        else:
            batches.append([file])
    return batches + [[file] for file in alone]


def compiled(result: Result) -> bool:
    return "[clang-diagnostic-error]" not in result.stdout


def tidy(setting: Setting, files: list[Path]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        batch = Path(folder, "batch.cc")
        write_batch(batch, [file.resolve() for file in files], setting.precompiled)
        return run([*TIDY, str(batch), "--", *FLAGS, *setting.flags])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--system", default="", help="the versions of the system's packages")
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    version = re.findall(r"version \S+", subprocess.getoutput("clang-tidy --version"))
    context = repr([TIDY, FLAGS, version, args.system, Path(".clang-tidy").read_text()])
    stamps = {
        (source, setting): args.cache
        / key_of(source, context + repr(setting).replace(str(ROOT), ""))
        for source, setting in settings_of(args.sources, args.build)
    }
    stale = defaultdict(list)
    for (source, setting), stamp in stamps.items():
        if not stamp.exists():
            stale[setting].append(source)

    def passes(setting: Setting, files: list[Path]) -> bool:
        passed = True
        for part, result in in_batches(files, functools.partial(tidy, setting), compiled):
            if result.returncode == 0:
                for source in part:
                    stamps[source, setting].touch()
                continue
            print(result.stdout, end="", flush=True)
            passed = False
            if not compiled(result):
                break  # If a header is broken, every other file would say the same.
        return passed

    work = [(setting, batch) for setting, files in stale.items() for batch in batches_of(files)]
    work.sort(key=lambda item: -len(item[1]))  # The long ones first, so that the jobs end together.
    print(f"{sum(map(len, stale.values()))} of {len(stamps)} files to check", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(lambda item: passes(*item), work))) else 1


if __name__ == "__main__":
    sys.exit(main())
