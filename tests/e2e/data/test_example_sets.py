"""From files of examples to a run's data: what is held out, mixing, lengths, the cache, and the
dry run."""

import collections
import gzip
import json
import os
import re
import resource
import subprocess

import pytest
from support.examples import make_chat_model, tune
from support.runs import files_under, json_lines, resume, tiny, untimed_rows


@pytest.fixture(autouse=True)
def base(megalith, text):
    make_chat_model(megalith)


def pairs(count, kind="q"):
    return [{"prompt": f"{kind}{i}", "completion": "a" * (1 + i % 7)} for i in range(count)]


def trained_on(megalith, *words):
    done = megalith.json(*words, "--dry-run", "--show-examples", 10**6)
    return [re.search(r"user\\n(\w+)", example["text"])[1] for example in done["examples"]]


def test_held_out_rows_are_spread_and_do_not_depend_on_the_seed(megalith):
    command = tune(megalith, pairs(150, "x") + pairs(50, "y"), "--split", "9,1")
    prompts = trained_on(megalith, *command)
    assert collections.Counter(prompt[0] for prompt in prompts) == {"x": 135, "y": 45}
    assert trained_on(megalith, *command, "--seed", 7) == prompts
    assert trained_on(megalith, *command, "--holdout", "tail")[-1] == "y29"
    held = megalith.json(*command, "--lr", 0)["validation_loss"]
    scored = megalith.json("eval", "--load", "base", "--data-path", "rows.jsonl", "--split", "9,1")
    assert scored["loss"] == pytest.approx(held, rel=1e-5)


def test_files_mix_by_weight_and_lose_no_example(megalith):
    for kind, count in [("x", 90), ("y", 10), ("z", 5)]:
        (megalith.folder / f"{kind}.jsonl").write_text(json_lines(pairs(count, kind)))
    command = ["train", "--load", "base", "--split", "1", "--data-path"]
    prompts = trained_on(megalith, *command, 0.6, "x.jsonl", 0.3, "y.jsonl", 0, "z.jsonl")
    assert collections.Counter(prompt[0] for prompt in prompts) == {"x": 90, "y": 45}
    assert {count for name, count in collections.Counter(prompts).items() if "y" in name} == {4, 5}
    assert len(set(prompts)) == 100
    assert "repeats" in megalith.error(*command, 1, "x.jsonl", 1e9, "y.jsonl")


def test_an_outlier_is_left_out_whole_and_named(megalith):
    rows = pairs(100)
    rows[40]["completion"] = "long " * 150
    done = megalith(*tune(megalith, rows), "--dry-run", "--json")
    assert re.search(r"1 training example is too long.*line 41.*: 1 left out whole", done.stderr)
    report = json.loads(done.stdout)
    assert report["seq_length"] <= 128
    assert report["splits"]["training"]["too_long"] == 1
    assert report["splits"]["training"]["lengths"]["longest"] < 40
    assert len(trained_on(megalith, *tune(megalith, rows, "--seq-length", 1024))) == 100
    assert (
        "1 cut at the end" in megalith(*tune(megalith, rows, "--long-examples", "truncate")).stderr
    )
    rendered = [{"text": "<|im_start|>" + "a" * length} for length in (5, 200)]
    assert "1 left out whole" in megalith(*tune(megalith, rendered, "--seq-length", 64)).stderr


def test_a_dry_run_reads_everything_and_writes_nothing(megalith):
    command = tune(megalith, pairs(500), "--save", "out", "--metrics-file", "m", "--dry-run")
    (megalith.folder / "base/model.safetensors").unlink(missing_ok=True)
    before = files_under(megalith.folder)
    report = megalith(*command).stdout
    assert "training: 500 examples" in report and "median" in report
    assert report.count("«<|im_start|>»assistant\\n[[") == 5
    assert "rows.jsonl, line 401" in report
    assert files_under(megalith.folder) == before and not (megalith.folder / "out").exists()
    assert "line 501" in megalith.error(
        *tune(megalith, [*pairs(500), {"prompt": "x"}]), "--dry-run"
    )
    documents = megalith.json(*tiny(split="1,0,0"), "--dry-run")
    assert documents["splits"]["training"]["counted"] == len(
        (megalith.folder / "text.txt").read_bytes()
    )
    assert len(documents["examples"][0]["input_ids"]) == 33


def history(megalith, *words, **options):
    (megalith.folder / "m").unlink(missing_ok=True)
    log = megalith(*words, "--metrics-file", "m", **options).stderr
    return untimed_rows(megalith.folder / "m"), log


def test_the_cache_is_reused_until_anything_that_the_tokens_depend_on_changes(megalith):
    rows = [*pairs(60), {"prompt": "", "completion": "a", "extra": 1}]
    command = tune(megalith, rows, "--data-cache-path", "cache")
    first, log = history(megalith, *command, "--threads", 2)
    again, second_log = history(megalith, *command, "--threads", 2)
    assert again == first and "are kept in" in log and "are taken from" in second_log
    assert "not read: extra" in second_log and "the first on line 61" in second_log
    evaluate = ["eval", "--load", "base", "--data-path", "rows.jsonl", "--data-cache-path", "cache"]
    assert "are taken from" in megalith(*evaluate).stderr

    path = megalith.folder / "rows.jsonl"
    times = path.stat()
    path.write_text(path.read_text().replace("aaa", "bbb"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert history(megalith, *command)[0] != first
    for flags in [
        ["--train-on-prompt"],
        ["--chat-template", "chatml"],
        ["--chat-template-kwargs", '{"tone": "!"}'],
        ["--add-special-tokens", "q1"],
        ["--ignore-fields", "extra"],
    ]:
        assert "are kept in" in megalith(*command, *flags, "--dry-run").stderr, flags


def test_a_damaged_cache_is_made_again_or_named(megalith):
    command = tune(megalith, pairs(60), "--data-cache-path", "cache")
    expected, _ = history(megalith, *command)
    (entry,) = (megalith.folder / "cache").glob("*.examples")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100])
    assert history(megalith, *command)[0] == expected and entry.read_bytes() == whole
    entry.write_bytes(whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:])
    assert entry.name in megalith.error(*command, status=1)


def test_the_cache_lies_under_save_or_nowhere(megalith, tmp_path):
    command = tune(megalith, pairs(200))
    (tmp_path / "tmp").mkdir()
    before = files_under(tmp_path)
    megalith(*command, "--no-save", env={"TMPDIR": str(tmp_path / "tmp")})
    assert files_under(tmp_path) == before
    megalith(*command, "--chat-template", "chat.jinja", "--save", "run", "--exit-interval", 1)
    assert "taken from" in megalith(*resume(), "--exit-interval", 2).stderr
    tune(megalith, pairs(201))
    megalith(*resume(), "--allow-data-change")
    assert len(list((tmp_path / "run/data-cache").glob("*.examples"))) == 1


@pytest.mark.parametrize("flags", [[], ["--data-cache-path", "cache"]], ids=["nameless", "kept"])
def test_one_rank_of_a_node_reads_the_rows(megalith, flags):
    command = tune(megalith, pairs(3000), *flags, "--global-batch-size", 4, "--epochs", 0.01)
    alone, _ = history(megalith, *command)
    os.mkfifo(megalith.folder / "pipe.jsonl")  # Which only one of them can read.
    piped = [str(word).replace("rows.jsonl", "pipe.jsonl") for word in command]
    with subprocess.Popen("cat rows.jsonl > pipe.jsonl", shell=True, cwd=megalith.folder):
        ranks, _ = history(megalith, *piped, "--nproc-per-node", 2)
    assert [row["loss"] for row in ranks] == pytest.approx([row["loss"] for row in alone], rel=1e-5)
    assert history(megalith, *command, "--nproc-per-node", 2)[0] == ranks
    bad = tune(megalith, [*pairs(3000), {"prompt": "x"}], *flags, "--nproc-per-node", 2)
    assert "line 3001" in megalith.error(*bad)


def test_the_first_of_several_bad_rows_is_named_whatever_the_threads(megalith):
    rows = pairs(40_000)
    rows[12_345] = rows[30_000] = {"prompt": "x"}
    assert "line 12346" in megalith.error(*tune(megalith, rows), "--threads", 4)


def test_a_date_in_the_template_stays_with_the_run(megalith):
    source = (megalith.folder / "chat.jinja").read_text()
    (megalith.folder / "dated.jinja").write_text("{{ strftime_now('%d %b') }}" + source)
    command = tune(megalith, pairs(200), "--chat-template", "dated.jinja")
    whole, _ = history(megalith, *command, env={"TZ": "EAST-14"})
    megalith(*command, "--save", "run", "--exit-interval", 1, env={"TZ": "EAST-14"})
    assert history(megalith, *resume(), env={"TZ": "WEST+12"})[0] == whole[1:]
    assert history(megalith, *command, env={"TZ": "WEST+12"})[0] != whole
    score = ["eval", *command[1:5], *command[-2:], "--data-cache-path", "cache"]
    assert len({megalith(*score, env={"TZ": zone}).stdout for zone in ("EAST-14", "WEST+12")}) == 2


def test_text_keeps_its_end_across_a_resume_whose_template_is_the_checkpoints(megalith):
    source = (megalith.folder / "chat.jinja").read_text()
    (megalith.folder / "ends.jinja").write_text(source + "{{ eos_token if false }}")
    command = tune(megalith, pairs(50) + [{"text": "abc"}] * 50, "--chat-template", "ends.jinja")
    whole, _ = history(megalith, *command)
    megalith(*command, "--save", "run", "--exit-interval", 1)
    assert history(megalith, *resume())[0] == whole[1:]


def test_a_cache_of_the_plain_layout_does_not_hide_a_bad_template(megalith):
    (megalith.folder / "base/chat_template.jinja").write_text("{% include 'x' %}")
    command = tune(megalith, pairs(5), "--data-cache-path", "cache")
    megalith(*command, "--chat-template", "none")
    assert "cannot be followed" in megalith.error(*command)


def test_rows_past_the_limit_are_refused_in_little_memory(megalith):
    million = gzip.compress(b'{"text":"a"}\n' * 1_000_000)
    (megalith.folder / "many.jsonl.gz").write_bytes(million * 51)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))

    command = ["eval", "--load", "base", "--data-path", "many.jsonl.gz", "--data-kind", "examples"]
    assert "many.jsonl.gz holds more than the 50,000,000" in megalith.error(
        *command, preexec_fn=cap
    )
