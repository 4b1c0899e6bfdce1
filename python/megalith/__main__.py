"""The `megalith` command, which replaces this process by the program."""

import os
import sys

from megalith._program import program_path


def main() -> None:
    program = program_path()
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
