"""No run is mistaken for another, and none destroys what another has left."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from support.runs import (
    LLAMA,
    await_steps,
    contents,
    edit_json,
    json_lines,
    latest,
    resume,
    rows,
    running,
    saved,
    steps,
    tiny,
)

PAIRS = [{"prompt": f"q{i}", "completion": f"a{i}"} for i in range(60)]
ENDLESS = {"train_iters": 100_000, "save_interval": 100_000}


def restart(number):
    return {"TORCHELASTIC_RESTART_COUNT": str(number), "TORCHELASTIC_RUN_ID": "job"}


def test_a_restart_resumes_only_what_its_own_job_saved(megalith, text, tmp_path):
    own = tiny(save="run", exit_interval=3)
    megalith(*own, env=restart(0))
    for number in (0, 1):
        other = tiny(save="run", train_iters=20, keep_last=1)
        assert "already holds checkpoints" in megalith.error(*other, env=restart(number))
    assert megalith.json(*own, env=restart(1))["iteration"] == 6
    assert saved(tmp_path / "run") == [3, 6]


@pytest.mark.parametrize("kind", ["text", "tokens", "examples"])
def test_other_data_of_the_same_size_is_refused(megalith, text, kind):
    def write(change):
        text.write_text(change(text.read_text()))
        (megalith.folder / "q.jsonl").write_text(json_lines(PAIRS).replace('"a', change('"e')))
        megalith("preprocess", "--input", text, "--output-prefix", "p", "--tokenizer-type", "bytes")

    write(str)
    data = {"text": "text.txt", "tokens": "p", "examples": "q.jsonl"}[kind]
    megalith(*tiny(data_path=data, tokenizer_type="bytes", save="run", exit_interval=1))
    write(str)  # The same bytes, at another time.
    assert "warning" not in megalith(*resume(), "--exit-interval", 1).stderr
    write(lambda words: words.replace("e", "o", 1))
    for save in ("run", "other"):
        error = megalith.error("train", "--load", "run", "--save", save)
        assert "is not that run's" in error and "--finetune" in error
    megalith(*resume(), "--exit-interval", 1, "--allow-data-change")
    assert megalith.json(*resume())["iteration"] == 8


@pytest.mark.parametrize("save", ["run", "other"])
def test_another_split_is_refused(megalith, checkpoint, save):
    words = ["train", "--load", "run", "--save", save, "--split", "50,50,0"]
    assert "is not that run's" in megalith.error(*words)


def test_other_weights_in_a_blend_begin_a_phase(megalith, text):
    text.with_name("b.txt").write_text(text.read_text().upper())
    megalith(*tiny(data_path=[0.8, "text.txt", 0.2, "b.txt"], save="run", exit_interval=2))
    same = megalith(*resume(), "--data-path", 4, "text.txt", 1, "b.txt", "--exit-interval", 2)
    other = megalith(*resume(), "--data-path", 0.4, "text.txt", 0.6, "b.txt")
    assert "a new blend" not in same.stderr and "a new blend begins after sample 8" in other.stderr


def test_another_tokenizer_is_refused(megalith, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "swapped")

    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["@"], vocab["#"] = vocab["#"], vocab["@"]  # The text has neither.

    edit_json(tmp_path / "swapped/tokenizer.json", swap)
    assert "its tokenizer is not" in megalith.error(*resume(), "--tokenizer-model", "swapped")
    megalith(*resume(), "--tokenizer-type", "bytes")


@pytest.fixture
def adapter(megalith, checkpoint):
    """The command that scores an adapter on `checkpoint`."""
    (megalith.folder / "q.jsonl").write_text(json_lines(PAIRS))
    data = ["--data-path", "q.jsonl"]
    megalith("train", "--load", "run", *data, "--lora-rank", 2, "--lr", 0.1, "--save", "adapter")
    return ["eval", "--load", "adapter", *data]


def test_an_adapter_loads_only_under_the_settings_that_it_was_trained_with(
    megalith, text, tmp_path
):
    megalith(*tiny(save="run", train_iters=1), *LLAMA.split())
    megalith("convert", "--load", "run", "--save", "base")
    longer = ["--max-position-embeddings", 64, "--seq-length", 64, "--data-path", "text.txt"]
    tune = ["--lora-rank", 2, "--train-iters", 2, "--lr", 0.1, "--add-special-tokens", "<new>"]
    megalith("train", "--load", "base", *longer, *tune, "--save", "adapter")
    score = ["eval", "--load", "adapter", *longer[2:]]
    loss = megalith.json(*score)["loss"]

    config = tmp_path / "base/config.json"
    original = json.loads(config.read_text()) | {"comment": "saved again", "attention_dropout": 0.5}
    for change, words in [
        ({"rms_norm_eps": 0.5}, "norm_epsilon was 1e-05 and is 0.5"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, "rotary_base was 10000"),
        ({"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}, "query_heads was 2"),
    ]:
        config.write_text(json.dumps(original | change))
        assert words in megalith.error(*score)
    assert words in megalith.error(*resume("adapter"))
    assert words in megalith(*score, "--lora-base", "base").stderr
    config.write_text(json.dumps(original))
    assert megalith.json(*score)["loss"] == loss

    # As another release would store them.
    manifest = latest(tmp_path / "adapter") / "megalith.json"
    edit_json(manifest, lambda stored: stored.update(base_settings={"later": "1", "window": "0"}))
    assert megalith.json(*score)["loss"] == loss
    edit_json(manifest, lambda stored: stored.pop("base_settings"))
    assert megalith.json(*score)["loss"] == loss


def test_an_adapter_loads_only_on_its_base_or_on_one_that_is_named(megalith, checkpoint, adapter):
    loss = megalith.json(*adapter)["loss"]
    megalith("convert", "--load", "run", "--save", "converted")
    megalith(*tiny(save="other", seed=7, exit_interval=4))
    shutil.rmtree(checkpoint)
    shutil.copytree(latest(megalith.folder / "other"), checkpoint)
    for words in (adapter, ["generate", *adapter[1:3], "--prompt", "a"], resume("adapter")):
        assert "was trained on other weights" in megalith.error(*words)
    assert megalith.json(*adapter, "--lora-base", "converted")["loss"] == loss
    megalith("generate", *adapter[1:3], "--prompt", "a", "--lora-base", "converted")
    megalith(*resume("adapter"), "--lora-base", "converted", "--epochs", 2)
    assert megalith.json(*adapter)["loss"] < loss


def test_an_adapter_beside_a_whole_model_goes_on_that_model(megalith, adapter, tmp_path):
    megalith("convert", "--load", "run", "--save", "both")
    for path in latest(tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(path, tmp_path / "both")
    megalith(*tiny(save="other", seed=7))
    elsewhere = {"base_model_name_or_path": str(tmp_path / "other")}
    edit_json(tmp_path / "both/adapter_config.json", lambda config: config.update(elsewhere))
    assert megalith.json("eval", "--load", "both", *adapter[3:]) == megalith.json(*adapter)


def test_an_adapters_base_is_not_pruned_or_moved(megalith, adapter, tmp_path):
    before = megalith.json(*adapter)
    megalith(*resume(), "--save-interval", 1, "--keep-last", 1)
    assert saved(tmp_path / "run") == [4, 8]
    assert megalith.json(*adapter) == before
    megalith("train", "--load", "run", *adapter[3:], "--lora-rank", 2, "--save", "second")
    back = ["train", "--load", "run/iter_0000004", "--save", "run"]
    assert "an adapter needs it" in megalith.error(*back)


def test_a_run_that_reached_its_target_is_finished(megalith, text, tmp_path):
    flags = {"load": "run", "save": "run", "keep_last": 1, "eval_interval": 2, "train_iters": 50}
    first = megalith.json(*tiny(target_validation_loss=9, **flags))
    result = contents(latest(tmp_path / "run"))
    again = megalith.json(*tiny(target_validation_loss=9, **flags))
    assert (again["iteration"], again["reached_target"]) == (first["iteration"], True)
    assert contents(latest(tmp_path / "run")) == result
    assert "has reached its target" in megalith.error("train", "--load", "run", "--save", "other")
    assert megalith.json(*tiny(target_validation_loss=0.1, **flags))["iteration"] == 50


def test_another_runs_metrics_are_kept(megalith, text, tmp_path):
    megalith(*tiny(metrics_file="m"))
    first = (tmp_path / "m").read_text()
    megalith(*tiny(metrics_file="m", train_iters=2))
    assert (tmp_path / "m.replaced-1").read_text() == first and len(steps(tmp_path / "m")) == 2
    with running(megalith, *tiny(metrics_file="m", **ENDLESS)) as process:
        await_steps(process, 1)
        assert "another run is writing" in megalith.error(*tiny(metrics_file="m"))
    with (tmp_path / "big").open("wb") as big:
        big.truncate(3 << 30)
    assert "other than metrics" in megalith.error(*tiny(metrics_file="big"))
    assert (tmp_path / "big").stat().st_size == 3 << 30


def test_the_lock_holds_when_its_folder_is_removed(megalith, text, tmp_path):
    with running(megalith, *tiny(save="run", **ENDLESS)) as process:
        await_steps(process, 1)
        shutil.rmtree(tmp_path / "run")
        assert "another run is saving" in megalith.error(*tiny(save="run"))
        process.terminate()
        process.stderr.read()
        assert process.wait() == 143
    assert len(saved(tmp_path / "run")) == 1


def in_shell(megalith, words, rest):
    line = f"{shlex.join(megalith.command(*words))} {rest}"
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=megalith.folder, check=False)


def test_closed_streams_never_become_files(megalith, text, tmp_path):
    in_shell(megalith, tiny(metrics_file="m", save="run", log_interval=1), "<&- >&- 2>&-")
    assert [row["iteration"] for row in rows(tmp_path / "m") if "loss" in row] == [*range(1, 9)]
    assert (tmp_path / "run/.megalith-lock").read_bytes() == b""


def test_a_saved_run_is_done_though_its_reader_has_gone(megalith, text):
    assert in_shell(megalith, tiny(save="run", train_iters=200), "2>&1 | true").returncode == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_saves_though_the_log_is_stuck(megalith, text, tmp_path, ranks):
    words = tiny(save="run", metrics_file="m", nproc_per_node=ranks, **ENDLESS)
    with running(megalith, *words) as process:
        await_steps(process, 1)
        size = -1
        while size != (size := (tmp_path / "m").stat().st_size):  # Until the pipe is full.
            time.sleep(0.5)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(timeout=120) == 128 + signal.SIGUSR1
    assert saved(tmp_path / "run") == [steps(tmp_path / "m")[-1]["iteration"]]


def test_a_time_limit_covers_the_start(megalith, text, tmp_path):
    os.mkfifo(tmp_path / "slow.txt")
    with subprocess.Popen("exec > slow.txt; sleep 1.5; cat text.txt", shell=True, cwd=tmp_path):
        words = tiny(data_path="slow.txt", exit_duration_in_mins=0.02, **ENDLESS)
        assert megalith.json(*words)["iteration"] == 1


def test_a_short_run_in_fp16_on_a_loaded_model_learns(megalith, checkpoint, tmp_path):
    megalith(*tiny(load="run", finetune=True, fp16=True, metrics_file="m"))
    assert not all(row["skipped"] for row in steps(tmp_path / "m"))


def test_a_run_that_ends_with_no_update_fails(megalith, text, tmp_path):
    words = tiny(fp16=True, train_iters=3, save="run")
    assert "every step so far overflowed" in megalith(*words, "--exit-interval", 2).stderr
    for _ in ("its last step", "once it is over"):
        error = megalith.error(*resume(), status=1)
        assert "[non-finite-loss]" in error and "--initial-loss-scale" in error
        assert saved(tmp_path / "run") == [2, 3]
    megalith(*tiny(fp16=True, train_iters=3, initial_loss_scale=1024))


def test_a_run_that_overflows_at_the_least_scale_stops_at_once(megalith, text):
    words = tiny(fp16=True, min_loss_scale=2**31, train_iters=10**5)
    assert "at iteration 3, with --min-loss-scale" in megalith.error(*words, status=1)


def test_the_command_to_go_on_works_without_the_optimizers_state(megalith, text):
    log = megalith(*tiny(save="run", no_save_optim=True, exit_interval=3)).stderr
    assert megalith.json(*shlex.split(log.split("to go on: megalith")[1]))["iteration"] == 8


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_row_cannot_become_a_command(megalith, checkpoint, tmp_path, shell):
    row = {"prompt": "'; touch CANARY #\\", "completion": "ok"}
    (tmp_path / "q.jsonl").write_text(json.dumps(row))
    log = megalith(
        "train", "--load", "run", "--data-path", "q.jsonl", "--lora-rank", 2, "--save", "o"
    ).stderr
    (command,) = re.findall("^to try it: megalith (.*)", log, re.MULTILINE)
    subprocess.run(
        [shell, "-c", f"{shlex.quote(megalith.program)} {command}"], cwd=tmp_path, check=False
    )
    assert not (tmp_path / "CANARY").exists()
