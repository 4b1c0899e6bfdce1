"""What a terminal, a pipe and the metrics file show of fine-tuning."""

import re

import pytest
from support.examples import make_chat_model, tune
from support.runs import on_a_terminal, rows, steps

# No answer can be told from its prompt, so two of its three tokens can be learnt: "a", and the end.
ROWS = [{"prompt": "Q", "completion": "a" + letter} for letter in "bcde" * 10]


@pytest.fixture
def words(megalith, text):
    make_chat_model(megalith)
    flags = ["--valid-data-path", "rows.jsonl", "--train-data-path", "rows.jsonl", "--no-save"]
    tune(megalith, ROWS)
    return ["train", "--load", "base", *flags, "--lr", 0.02, "--epochs", 20, "--log-interval", 10]


def test_a_terminal_gets_short_lines_and_a_pipe_gets_megatrons(megalith, words):
    screen = on_a_terminal(megalith, *words).decode()
    assert re.search(r"validation at step 0 \| loss [\d.]+ \| token accuracy [\d.]+%\r", screen)
    line = r"step 10/\d+ \| epoch [\d.]+ \| loss [\d.]+ \| token accuracy [\d.]+% \| \w+ left\r"
    assert re.search(line, screen) and "consumed samples" not in screen
    log = megalith(*words).stderr
    assert "| consumed samples:" in log and "token accuracy" not in log
    assert " validation loss at iteration 0 | lm loss value:" in log


@pytest.mark.parametrize("layout", [[], ["--tensor-model-parallel-size", 2, "--nproc-per-node", 2]])
def test_the_metrics_start_with_the_untuned_model(megalith, words, layout):
    for _ in range(2):  # The second run replaces the first one's rows.
        megalith(*words, *layout, "--metrics-file", "m")
    first, second, *_, last = rows(megalith.folder / "m")
    untuned = megalith.json("eval", "--load", "base", "--data-path", "rows.jsonl")["loss"]
    assert (first["iteration"], second["iteration"]) == (0, 1)
    assert first["validation_loss"] == pytest.approx(untuned, abs=1e-5)
    assert last["validation_mean_token_accuracy"] == pytest.approx((2 + 1 / 4) / 3, abs=1e-6)
    assert steps(megalith.folder / "m")[-1]["epoch"] == 20
