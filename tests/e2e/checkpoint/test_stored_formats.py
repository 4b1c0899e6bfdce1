"""What a release stored opens whole today. The figures are those that the release itself gave."""

import json
import shutil

import pytest
from support.runs import GOLDENS, edit_json, losses, resume, rows

DATA = ["--data-path", "data_text_document"]


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(GOLDENS / "format-1", tmp_path, dirs_exist_ok=True)
    moved = {"base_model_name_or_path": str(tmp_path / "checkpoint/iter_0000004")}
    edit_json(tmp_path / "adapter/iter_0000004/adapter_config.json", lambda c: c.update(moved))


@pytest.mark.parametrize(
    ("name", "loss", "last_loss"),
    [
        ("checkpoint", 4.856372833251953, 4.615914344787598),
        ("checksummed", 4.856372833251953, 4.615914344787598),
        ("bf16", 5.211030960083008, 5.1331658363342285),
        ("adapter", 4.854381561279297, 4.903805255889893),
    ],
)
def test_a_run_has_its_weights_and_goes_on(megalith, name, loss, last_loss):
    done = megalith("eval", "--load", name, *DATA, "--seq-length", 16, "--json")
    assert "warning" not in done.stderr
    scored = json.loads(done.stdout)
    assert (scored["loss"], scored["tokens"]) == (pytest.approx(loss, abs=1e-5), 721)
    # Four more steps need the masters, the moments, the schedule and the place in the data.
    ended = megalith.json("train", "--load", name, "--save", name, *DATA, "--fp32")
    assert (ended["iteration"], ended["loss"]) == (8, pytest.approx(last_loss, abs=1e-5))
    greedy = ["--prompt", "The", "--temperature", 0, "--max-new-tokens", 3]
    assert megalith.json("generate", "--load", name, *greedy)["text"] == "   "


@pytest.mark.parametrize(("name", "precision"), [("checkpoint", "--fp32"), ("bf16", "--bf16")])
def test_a_run_would_keep_its_precision_on_a_gpu(resolved, name, precision):
    flags = resolved("train", "--load", name, "--device", "cuda")
    assert flags.keys() & {"--fp32", "--bf16", "--fp16"} == {precision}


def test_a_trace_has_its_findings_output_stages_and_events(megalith):
    summary = megalith("summary", "--trace-path", "trace.json").stdout
    for part in [
        "DANGEROUS: 1 high finding",
        "[2] sh, in after_execution: read /home/sandbox/.ssh/id_rsa",
        "  | done",
        "after_execution : 1.6 MiB (+976.0 KiB)",
        "Total Events   : 5",
        "read /etc/ld.so.cache",
    ]:
        assert part in summary


def test_a_run_on_examples_goes_on_with_the_samples_that_it_would_have_had(megalith):
    """Its rows have each kind of field, token and length that is now read otherwise."""
    command = [*resume("examples"), "--data-path", "examples.jsonl", "--metrics-file", "m"]
    logs = [megalith(*command, *flags).stderr for flags in (["--exit-interval", 7], [])]
    assert all("is not that run's" not in log and "as release 0.1.0 did" in log for log in logs)
    before = [6.924316, 6.863784, 6.633015, 6.9061, 6.695185]
    after = [6.55795, 6.728595, 6.695654, 6.849268, 6.497931]
    assert losses(megalith.folder / "m") == pytest.approx(before + after, abs=1e-5)
    assert rows(megalith.folder / "m")[-1]["validation_loss"] == pytest.approx(6.644738, abs=1e-5)
    anew = ["train", "--load", "examples", "--finetune", "--data-path", "examples.jsonl"]
    assert '"label" makes this a row of preferences' in megalith.error(*anew)


def test_a_run_that_changed_course_keeps_its_blend_and_its_schedule(megalith):
    shutil.copytree(GOLDENS / "format-2", megalith.folder, dirs_exist_ok=True)
    ended = megalith.json(*resume("changed"))
    assert (ended["iteration"], ended["loss"]) == (9, pytest.approx(4.482375144958496, abs=1e-5))
