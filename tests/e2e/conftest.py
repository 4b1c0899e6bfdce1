"""Fixtures for the tests that need nothing but the program."""

import pytest
from support.jobs import starter
from support.runs import TEXT, steps, tiny


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path_factory):
    # A missing path may look like a model's name, and must never reach the hub.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "huggingface"))
    # Tiny models gain nothing from threads.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def text(tmp_path):
    """The file that `tiny` trains on."""
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture
def start(megalith):
    """Starts the program in the background."""
    with starter(megalith.folder) as start_process:
        yield lambda words, env=None, inside=(): start_process(
            [*inside, *megalith.command(*words)], env
        )


@pytest.fixture
def checkpoint(megalith, text):
    """The folder of iteration 4 of 8, under `run`."""
    megalith(*tiny(save="run", exit_interval=4))
    return text.parent / "run/iter_0000004"


@pytest.fixture
def resolved(megalith):
    """Each flag's value, as --print-config gives it."""

    def values(*words):
        config = megalith.json(*words, "--print-config")
        return {flag: " ".join(row["values"]) for flag, row in config.items()}

    return values


@pytest.fixture
def column(megalith):
    """One field of each step of a run."""

    def of_a_run(field, *words):
        megalith(*words, "--metrics-file", "m")
        return [row[field] for row in steps(megalith.folder / "m")]

    return of_a_run
