"""Running `trace`, and reading what it wrote."""

import json
import pickle

import pytest
from support.nodes import can_mount

needs_sandbox = pytest.mark.skipif(not can_mount(), reason="user namespaces are not allowed here")
PYTHON = "/usr/bin/python3"  # One that any user can read.


class Trace:
    def __init__(self, done, path):
        self.summary, self.log = done.stdout, done.stderr
        self.json = json.loads(path.read_text())
        self.run, self.findings = self.json["run"], self.json["findings"]
        self.stages = {stage["name"]: stage for stage in self.run["stages"]}

    def events(self, name):
        """Each with its arguments as further keys."""
        found = [event for event in self.json["events"] if event["eventName"] == name]
        return [{**event, **{a["name"]: a["value"] for a in event["args"]}} for event in found]

    def grave(self):
        return {f["name"] for f in self.findings if f["severity"] in ("moderate", "high")}


def trace(megalith, *words, status=0, **options):
    done = megalith("trace", *words, status=status, **options)
    return Trace(done, megalith.folder / "trace.json")


def script(megalith, code, *words, **options):
    (megalith.folder / "sample.py").write_text(code)
    loader = ["--loader", "python", "--python", PYTHON, "--script", "sample.py"]
    return trace(megalith, *loader, *words, **options)


def pickle_that_runs(code):
    class Sample:
        def __reduce__(self):
            return exec, (code, {})

    return pickle.dumps(Sample())
