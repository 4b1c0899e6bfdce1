"""Puts the Python package, over the built program, within reach of other processes too."""

import os
from pathlib import Path

import pytest
from support.runs import ROOT


@pytest.fixture(autouse=True)
def package_path(megalith, monkeypatch):
    monkeypatch.setenv("MEGALITH", megalith.program)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(megalith.folder / "cache"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(megalith.folder)
