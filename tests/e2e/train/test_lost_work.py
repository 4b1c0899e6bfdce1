"""What happens around a run, to its data, its disk, its ranks or its folder, costs it no work."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.jobs import job, wait_until
from support.runs import (
    await_steps,
    contents,
    json_lines,
    latest,
    resume,
    running,
    saved,
    steps,
    tiny,
)

ENDLESS = {"train_iters": 100_000, "save_interval": 100_000}
TOKENS = {"data_path": "p", "tokenizer_type": "bytes"}
PAIRS = json_lines({"prompt": f"q{i}", "completion": f"a{i}"} for i in range(60))


@pytest.fixture
def pair(megalith, text):
    megalith("preprocess", "--input", text, "--output-prefix", "p", "--tokenizer-type", "bytes")
    return {end: text.parent / f"p_text_document.{end}" for end in ("bin", "idx")}


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)


def overwrite_with_its_old_time(path):
    before = path.stat()
    overwrite(path, path.read_bytes()[2:] + b"a\0")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "renamed": lambda path: overwrite_with_its_old_time(path.rename(path.with_name("moved"))),
    "overwritten": lambda path: overwrite(path, path.read_bytes()[2:] + b"a\0"),
}


@pytest.mark.parametrize(
    ("change", "end", "ranks"),
    [(change, end, 1) for change in CHANGES for end in ("bin", "idx")] + [("emptied", "bin", 2)],
)
def test_data_that_changes_under_a_run_is_named_and_not_trained_on(
    megalith, pair, tmp_path, change, end, ranks
):
    flags = {**TOKENS, **ENDLESS, "nproc_per_node": ranks, "log_interval": 1}
    original = pair[end].read_bytes()
    with running(megalith, *tiny(save="run", **flags)) as process:
        await_steps(process, 2)
        CHANGES[change](pair[end])
        log = process.stderr.read()
        assert process.wait() == 1
    (stopped,) = saved(tmp_path / "run")
    error = log.splitlines()[-1]
    assert pair[end].name in error and "while it was in use" in error
    assert f"iter_{stopped:07}" in error

    pair[end].write_bytes(original)
    megalith(*tiny(save="alone", exit_interval=stopped, **flags))
    assert contents(latest(tmp_path / "run")) == contents(latest(tmp_path / "alone"))


@pytest.mark.parametrize(("change", "ranks"), [("emptied", 1), ("halved", 1), ("emptied", 2)])
def test_a_sample_order_that_is_cut_short_under_a_run_loses_no_step(
    megalith, pair, tmp_path, change, ranks
):
    flags = {**TOKENS, **ENDLESS, "nproc_per_node": ranks, "log_interval": 1}
    flags["train_iters"] = 10**6  # A smaller order is kept in memory.
    with running(megalith, *tiny(save="run", **flags)) as process:
        await_steps(process, 2)
        order = max(tmp_path.glob("run/data-cache/*.order"), key=os.path.getsize)
        CHANGES[change](order)
        log = process.stderr.read()
        assert process.wait() == 1
    (stopped,) = saved(tmp_path / "run")
    assert f"{order.name} is damaged" in log.splitlines()[-1]

    megalith(*tiny(save="alone", exit_interval=stopped, **flags))
    assert contents(latest(tmp_path / "run")) == contents(latest(tmp_path / "alone"))


def test_touching_or_replacing_the_data_does_not_stop_a_run(megalith, pair, tmp_path):
    with running(megalith, *tiny(**TOKENS, **ENDLESS)) as process:
        await_steps(process, 1)
        pair["bin"].touch()
        await_steps(process, 400)  # More than the pipe holds.
        (tmp_path / "new").write_text("x")
        (tmp_path / "new").replace(pair["bin"])
        pair["idx"].unlink()
        await_steps(process, 400)


def test_a_blend_of_more_files_than_may_be_open_is_saved(megalith, pair, tmp_path):
    words = tiny(data_path=[f"p{n}" for n in range(40)], tokenizer_type="bytes", save="run")
    for n in range(40):
        for end, path in pair.items():
            os.link(path, tmp_path / f"p{n}.{end}")
    megalith(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    assert saved(tmp_path / "run") == [8]


def test_a_bin_that_is_longer_than_its_index_is_refused(megalith, pair):
    pair["bin"].write_bytes(b"a\0" + pair["bin"].read_bytes())
    assert "not one pair" in megalith.error(*tiny(**TOKENS))


def test_a_signal_saves_though_the_reader_of_the_metrics_is_stuck(megalith, text, tmp_path):
    with running(megalith, *tiny(save="run", metrics_file="/dev/stdout", **ENDLESS)) as process:
        os.set_blocking(process.stderr.fileno(), False)
        wait_until(lambda: "lm loss" in (process.stderr.buffer.read() or b"").decode())
        while time.sleep(0.5) or process.stderr.buffer.read():  # Until the other pipe is full.
            pass
        process.terminate()
        assert process.wait(timeout=120) == 143
    assert len(saved(tmp_path / "run")) == 1


def test_metrics_may_share_the_logs_file(megalith, text, tmp_path):
    with (tmp_path / "log").open("a") as log:
        command = megalith.command(*tiny(metrics_file="/dev/fd/2"))
        subprocess.run(command, cwd=tmp_path, stderr=log, check=True)
    assert (tmp_path / "log").read_text().count('{"iteration":8,"loss"') == 1


def test_a_stuck_rank_is_named_soon_after_a_signal(start, text, tmp_path):
    # Both at once, since each takes 20 s. The usual deadline is ten minutes.
    words = job(nproc_per_node=2, train_iters=10**6, save_interval=2, keep_last=1)
    runs = [start([*words, "--save", f"run{rank}"]) for rank in (0, 1)]
    for rank, run in enumerate(runs):
        wait_until(lambda run=run: "saved" in run.log)
        os.kill(run.ranks()[rank], signal.SIGSTOP)
        run.process.terminate()
    for rank, run in enumerate(runs):
        error = run.error(1)
        assert error.startswith(f"error: rank {rank} (")
        assert error.endswith(
            f"The last checkpoint is run{rank}/{latest(tmp_path / f'run{rank}').name}"
        )


def test_a_time_limit_runs_on_through_a_restart(start, text, tmp_path):
    flags = {"max_restarts": 1, "exit_duration_in_mins": 0.05, "metrics_file": "m"}
    run = start(tiny(save="run", **flags, **ENDLESS))
    run.await_training()
    (rank,) = run.ranks()
    os.kill(rank, signal.SIGSTOP)
    time.sleep(3)
    os.kill(rank, signal.SIGKILL)
    run.end(0)
    assert len(steps(tmp_path / "m")) == 1


@pytest.mark.parametrize(
    "name", ["data/text.txt", os.fsdecode(b"caf\xe9 100%41.txt"), "data/*.txt"]
)
def test_a_project_that_has_moved_resumes(megalith, text, tmp_path, name):
    project = megalith.folder = tmp_path / "project"
    (project / "data").mkdir(parents=True)
    shutil.copy(text, project / name.replace("*", "a"))
    megalith(*tiny(data_path=name, save="runs/alone"))
    megalith(*tiny(data_path=name, save="runs/run", exit_interval=4))
    project.rename(tmp_path / "moved")
    megalith.folder = tmp_path
    assert "warning" not in megalith(*resume("moved/runs/run")).stderr
    run, alone = (contents(latest(tmp_path / "moved/runs" / each)) for each in ("run", "alone"))
    assert run.pop("megalith.json") and alone.pop("megalith.json") and run == alone


def test_a_checkpoint_shows_nothing_of_the_machine(megalith, text, tmp_path):
    (tmp_path / "secret").mkdir()
    (tmp_path / "secret/valid.txt").write_text(text.read_text())
    (tmp_path / "project").mkdir()
    megalith.folder = tmp_path / "project"
    paths = {
        "data_path": None,
        "train_data_path": shutil.copy(text, megalith.folder),
        "valid_data_path": "../secret/valid.txt",
        "data_cache_path": tmp_path / "secret/cache",
    }
    megalith(*tiny(save="run", exit_interval=2, **paths))
    run = megalith.folder / "run"
    everything = b"".join(contents(latest(run)).values())
    assert tmp_path.name.encode() not in everything and b"secret" not in everything
    assert "/.megalith-paths" in (run / ".gitignore").read_text().splitlines()
    assert "warning" not in megalith(*resume(), "--exit-interval", 2).stderr

    shutil.copytree(latest(run), megalith.folder / "published")
    assert "give --valid-data-path again" in megalith.error("train", "--load", "published")


def test_an_adapter_finds_a_base_that_has_moved_with_it(megalith, text, tmp_path):
    project = megalith.folder = tmp_path / "project"
    project.mkdir()
    (project / "q.jsonl").write_text(PAIRS)
    megalith(*tiny(data_path=text, save="models/base"))
    tune = ["train", "--load", "models/base", "--data-path", "q.jsonl", "--lora-rank", 2]
    megalith(*tune, "--save", "runs/adapter", "--exit-interval", 1)
    assert "/data-cache" in (project / "runs/adapter/.gitignore").read_text().splitlines()
    megalith.folder = project.rename(tmp_path / "moved")
    megalith(*resume("runs/adapter"))
    config = latest(megalith.folder / "runs/adapter") / "adapter_config.json"
    base = json.loads(config.read_text())["base_model_name_or_path"]
    assert base == str(latest(megalith.folder / "models/base"))


def test_going_back_by_editing_the_pointer_sets_later_checkpoints_aside(megalith, text, tmp_path):
    megalith(*tiny(save="run", save_interval=4))
    final = contents(latest(tmp_path / "run"))
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("4\n")
    megalith(*resume(), "--lr", 0.1)
    assert contents(tmp_path / "run/replaced-1/iter_0000008") == final


def test_a_time_limit_saves_though_the_log_is_stuck(megalith, text, tmp_path):
    with running(megalith, *tiny(save="run", exit_duration_in_mins=0.04, **ENDLESS)) as process:
        assert process.wait(timeout=120) == 0
    assert len(saved(tmp_path / "run")) == 1


def test_a_supervisor_whose_log_is_stuck_still_obeys_a_signal(megalith, text, tmp_path):
    words = job(nproc_per_node=2, train_iters=10**6, metrics_file="m")
    with running(megalith, *words) as process:
        await_steps(process, 1)
        size = -1
        while size != (size := (tmp_path / "m").stat().st_size):  # Until the pipe is full.
            time.sleep(0.5)
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(ranks[1]), signal.SIGKILL)
        process.terminate()
        assert process.wait(timeout=120) in (1, 143)


def test_best_losses_are_compared_only_on_the_same_data(megalith, text, tmp_path):
    shutil.copy(text, tmp_path / "valid.txt")
    data = {"data_path": None, "train_data_path": text, "valid_data_path": "valid.txt"}
    megalith(*tiny(save="run", keep_best=True, eval_interval=2, exit_interval=4, lr=0.01, **data))
    (tmp_path / "valid.txt").write_text("ZQ#" * 2000)
    assert "other validation data" in megalith.error(*resume())
    result = megalith.json(*resume(), "--allow-data-change")
    assert result["best_validation_loss"] > result["loss"]
    assert (tmp_path / "run/best").resolve().name in ("iter_0000006", "iter_0000008")


def test_best_losses_on_examples_are_compared_only_on_the_same_data(megalith, checkpoint, tmp_path):
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text(PAIRS)
    words = [
        "train",
        "--load",
        "run",
        "--finetune",
        "--save",
        "tuned",
        "--keep-best",
        "--epochs",
        3,
    ]
    words += ["--train-data-path", "train.jsonl", "--valid-data-path", "valid.jsonl"]
    megalith(*words, "--eval-interval", 1, "--exit-interval", 1, "--micro-batch-size", 1)
    assert (
        "starts anew" in megalith(*resume("tuned"), "--eval-iters", 1, "--exit-interval", 1).stderr
    )
    (tmp_path / "valid.jsonl").write_text(PAIRS.replace('"a', '"b'))
    assert "other validation data" in megalith.error(*resume("tuned"))


def test_a_best_that_a_copy_made_a_folder_becomes_a_link_again(megalith, text, tmp_path):
    megalith(*tiny(save="run", keep_best=True, eval_interval=2, exit_interval=4, lr=0.01))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    megalith(*resume("copy"))
    assert (tmp_path / "copy/best").resolve().name == "iter_0000008"
    assert contents(next(tmp_path.glob("copy/replaced-*/best"))) == contents(tmp_path / "run/best")


def test_paths_with_dots_and_links_resume(megalith, text, tmp_path):
    for name in ("scripts", "data"):
        (tmp_path / "project" / name).mkdir(parents=True)
    shutil.copy(text, tmp_path / "project/data")
    megalith.folder = tmp_path / "project/scripts"
    megalith(*tiny(data_path="../data/text.txt", save="../out", exit_interval=2))
    (tmp_path / "project").rename(tmp_path / "moved")
    megalith.folder = tmp_path
    (tmp_path / "link").symlink_to("moved/out")
    megalith(*resume("link"), "--exit-interval", 2)
    latest(tmp_path / "link").rename(tmp_path / "cold")
    (tmp_path / "link/iter_0000004").symlink_to(tmp_path / "cold")
    assert megalith.json(*resume("moved/out"))["iteration"] == 8
