"""A run that is given no --save is kept all the same."""

import os
import re
import shlex
import signal
import subprocess

import pytest
from support.jobs import job
from support.nodes import with_tmpfs
from support.runs import await_steps, contents, latest, running, saved, tiny

pytestmark = pytest.mark.usefixtures("text")


def test_each_run_gets_a_new_folder_with_its_newest_checkpoint(megalith, tmp_path):
    megalith(*job(save="named"))
    for number in (1, 2):
        folder = f"megalith-train-{number}"
        done = megalith(*job(save=None, save_interval=1, nproc_per_node=number))
        assert f"the run is kept in {folder};" in done.stderr and "warning" not in done.stderr
        assert f"checkpoint {folder}/iter_0000003" in done.stdout
        assert saved(tmp_path / folder) == [3]
    named, default = (contents(latest(tmp_path / name)) for name in ("named", "megalith-train-1"))
    assert named.keys() == default.keys()
    assert all(named[name] == default[name] for name in named if name != "megalith.json")


def test_a_signal_saves_there_and_the_run_goes_on(megalith, tmp_path):
    with running(megalith, *tiny(save=None, train_iters=10**5)) as process:
        await_steps(process, 1)
        process.send_signal(signal.SIGUSR1)
        (command,) = re.findall("^to go on: megalith (.*)", process.stderr.read(), re.MULTILINE)
    (stopped,) = saved(tmp_path / "megalith-train-1")
    assert megalith.json(*shlex.split(command), "--exit-interval", 1)["iteration"] == stopped + 1


def test_a_run_with_nothing_to_keep_leaves_no_folder(megalith, checkpoint, tmp_path):
    before = set(tmp_path.iterdir())
    megalith(*tiny(no_save=True))
    megalith(*tiny(save=None, data_path=None, mock_data=True, vocab_size=64))
    megalith(*tiny(save=None), "--dry-run")
    megalith(*tiny(save=None, lr=1e30), status=1)
    megalith("train", "--load", "run", "--train-iters", 4)
    assert set(tmp_path.iterdir()) == before


def in_a_small_folder(megalith, options, words, **variables):
    """Runs in a file system of its own, which is mounted with `options`."""
    (megalith.folder / "small").mkdir(exist_ok=True)
    inside = [*with_tmpfs(megalith.folder / "small", options), "env", "--chdir", "small"]
    return subprocess.run(
        [*inside, *megalith.command(*words)],
        cwd=megalith.folder,
        env={**os.environ, "HOME": "..", **variables},
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_folder_that_cannot_keep_the_run_is_found_out_at_the_start(megalith, tmp_path):
    megalith(
        "preprocess", "--input", "text.txt", "--output-prefix", "p", "--tokenizer-type", "bytes"
    )
    words = tiny(save=None, data_path="../p", tokenizer_type="bytes", hidden_size=64)
    done = in_a_small_folder(megalith, "size=1m", words)
    assert done.returncode == 0 and "in megalith-train-1, without Adam's moments" in done.stderr

    done = in_a_small_folder(megalith, "ro", words)
    assert done.returncode == 0 and "cannot be kept in the current folder" in done.stderr
    assert saved(tmp_path / "megalith-train-1") == [8]

    nowhere = {"HOME": ".", "TMPDIR": "."}
    done = in_a_small_folder(megalith, "ro", words, **nowhere)
    assert done.returncode == 2 and "lm loss" not in done.stderr
    assert "[read-only-fs]" in done.stderr and "add --save DIR, or --no-save" in done.stderr
    done = in_a_small_folder(megalith, "ro", ["doctor", *words[1:]], **nowhere)
    assert "add --save DIR, or --no-save" in done.stdout
    assert in_a_small_folder(megalith, "ro", [*words, "--no-save"], **nowhere).returncode == 0
