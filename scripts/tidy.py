"""Runs clang-tidy in parallel, and skips each file that has passed before with the same content.

A pass is keyed by the file, the project's headers that it includes, its compiler flags, the checks
and the system's versions. No absolute path enters the key, so every clone shares the results.
"""

import argparse
import functools
import hashlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
# Most of the time would go on the bodies of library templates that nothing uses.
TIDY = ["clang-tidy", "--quiet", "--extra-arg=-fdelayed-template-parsing", "--extra-arg=-w"]


@functools.cache
def includes(path: Path) -> list[Path]:
    names = [name.decode() for name in INCLUDE.findall(path.read_bytes())]
    folders = [path.parent, Path("src"), Path("tests")]
    return [folder / name for name in names for folder in folders if (folder / name).is_file()]


def key_of(source: Path, context: str) -> str:
    read = [source]
    for path in read:
        read += [header for header in includes(path) if header not in read]
    digest = hashlib.sha256(context.encode())
    for path in read:
        digest.update(bytes(path) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def compile_commands(build: Path) -> dict[Path, str]:
    entries = json.loads((build / "compile_commands.json").read_text())
    return {
        Path(entry["file"]).resolve(): entry["command"]
        .replace(str(Path(entry["directory"]).parent.parent), "")
        .replace(" -Werror", "")
        for entry in entries
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--system", default="", help="the versions of the system's packages")
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    commands = compile_commands(args.build)
    version = re.findall(r"version \S+", subprocess.getoutput("clang-tidy --version"))
    context = repr([TIDY, version, args.system, Path(".clang-tidy").read_text()])
    stamps = {
        source: args.cache / key_of(source, context + commands.get(source.resolve(), ""))
        for source in args.sources
    }

    def passes(source: Path) -> bool:
        done = subprocess.run([*TIDY, "-p", args.build, source], capture_output=True, text=True)
        if done.returncode == 0:
            stamps[source].touch()
        else:
            print(done.stdout + done.stderr, end="", flush=True)
        return done.returncode == 0

    stale = [source for source, stamp in stamps.items() if not stamp.exists()]
    print(f"{len(stale)} of {len(stamps)} files to check", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(passes, stale))) else 1


if __name__ == "__main__":
    sys.exit(main())
