"""How a loader in the sandbox speaks to the tracer. It runs on any Python from 3.8."""

from __future__ import annotations

import contextlib
import json
import os
import sys

REPORT = 3
os.set_inheritable(REPORT, False)
_known = set(sys.modules)


def report(**fields: object) -> None:
    """Takes `extra`, `errors` and `warnings`, each a dict."""
    line = json.dumps(fields, default=repr).encode() + b"\n"
    with contextlib.suppress(OSError):  # The sample may have closed it.
        while line:
            line = line[os.write(REPORT, line) :]


def end_stage(name: str) -> None:
    # The tracer measures while this call waits. There is no such file.
    with contextlib.suppress(OSError):
        os.open(f"/loader/stage/{name}", os.O_RDONLY)
    # A lazy module would import more if it were asked for an attribute.
    new = {key: module for key, module in list(sys.modules.items()) if key not in _known}
    files = {key: getattr(module, "__dict__", {}).get("__file__") for key, module in new.items()}
    _known.update(new)
    report(stage=name, imports=files)
