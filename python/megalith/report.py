"""Sends a run's --metrics-file to MLflow or Weights & Biases. No step is sent twice."""

import argparse
import contextlib
import sys
import time
from pathlib import Path

from megalith._trackers import TRACKERS, Reporter


def main() -> int:
    parser = argparse.ArgumentParser("python -m megalith.report", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--to", choices=TRACKERS, action="append", required=True)
    parser.add_argument("--follow", action="store_true", help="keep sending new rows, until Ctrl-C")
    args = parser.parse_args()
    if not args.follow and not args.file.is_file():
        parser.error(f"there is no file {args.file}; add --follow to wait for it")
    with Reporter(args.file, args.to, {}) as reporter, contextlib.suppress(KeyboardInterrupt):
        reporter.send()
        while args.follow:
            time.sleep(1)
            reporter.send()
    return 0 if reporter.is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
