"""Fixtures for the tests that run the program itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# With this package, transformers and bitsandbytes would ask the Hub for kernels.
sys.modules["kernels"] = None
os.environ["USE_HUB_KERNELS"] = "0"


class Megalith:
    """Runs the built program in a test's own folder."""

    def __init__(self, folder):
        self.folder, self.variables = folder, {}
        self.program = os.environ.get("MEGALITH", str(ROOT / "build/release/megalith"))

    def command(self, *words):
        return [self.program, *map(str, words)]

    def __call__(self, *words, status=0, env=None, **options):
        done = subprocess.run(
            self.command(*words),
            cwd=self.folder,
            env={**os.environ, **self.variables, **(env or {})},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=900,
            **options,
        )
        assert done.returncode == status, done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def error(self, *words, status=2, **options):
        """The one error message of a run that must stop."""
        lines = self(*words, status=status, **options).stderr.splitlines()
        (message,) = [line for line in lines if line.startswith("error")]
        return message


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Fails a test that is skipped for a reason which MEGALITH_ALLOWED_SKIPS does not list."""
    report = yield
    allowed = os.environ.get("MEGALITH_ALLOWED_SKIPS")
    if allowed and report.skipped and not any(w in report.longrepr[2] for w in allowed.split("|")):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.fixture
def megalith(tmp_path):
    return Megalith(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if "MEGALITH_TEST_DATA" not in os.environ:
        pytest.skip("MEGALITH_TEST_DATA is not set")
    return Path(os.environ["MEGALITH_TEST_DATA"])
