"""The tutorial's notebook, in a real kernel."""

import nbformat
from nbclient import NotebookClient
from support.runs import ROOT


def test_the_notebook_runs_and_shows_its_progress(megalith):
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    NotebookClient(notebook, timeout=900).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (bar,) = [each.data["text/html"] for each in outputs if "text/html" in each.get("data", {})]
    assert '<progress value="24" max="24">' in bar and "validation_loss" in bar
    assert any("image/svg+xml" in each.get("data", {}) for each in outputs)
    scores, answer = "".join(
        each.text for each in outputs if each.get("name") == "stdout"
    ).splitlines()
    assert scores.startswith("before: 0.0 ") and float(scores.split()[-1]) > 0.5
    assert answer == "2021-03-03"
    assert (megalith.folder / "dates.gguf").exists()
