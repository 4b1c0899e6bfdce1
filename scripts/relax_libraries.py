"""Edits what the program and Gloo ask of the system, so that a bundle runs beyond Debian 12."""

import sys
from pathlib import Path

import lief

NEWER, OLDER = "GLIBCXX_3.4.30", "GLIBCXX_3.4.11"
OLDER_HASH = 0x297F861  # The ELF hash of that name.
WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"


def symbols_of(binary: "lief.ELF.Binary", version: str) -> list["lief.ELF.Symbol"]:
    return [
        symbol
        for symbol in binary.imported_symbols
        if symbol.symbol_version.has_auxiliary_version
        and symbol.symbol_version.symbol_version_auxiliary.name.startswith(version)
    ]


def relax(path: Path) -> None:
    binary = lief.ELF.parse(path)
    # RHEL 9 has only the older condition_variable::wait, which differs only under pthread_cancel.
    for symbol in symbols_of(binary, NEWER):
        if symbol.name != WAIT:
            sys.exit(f"{path.name} needs {symbol.name} of {NEWER}, which RHEL 9 lacks")
        version = symbol.symbol_version.symbol_version_auxiliary
        version.name, version.hash = OLDER, OLDER_HASH
    # We never use Gloo over InfiniBand. A bundled libibverbs would hide the machine's own from
    # NCCL, and only that one finds its devices.
    for symbol in symbols_of(binary, "IBVERBS"):
        symbol.binding = lief.ELF.Symbol.BINDING.WEAK
        symbol.symbol_version.as_global()
    if binary.has_library("libibverbs.so.1"):
        binary.remove_version_requirement("libibverbs.so.1")
        binary.remove_library("libibverbs.so.1")
    binary.write(path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        relax(Path(name))
