"""What scripts rely on: records with --json, lines that no text can forge, and safe suggestions."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import unicodedata

import pytest
from support.jobs import ENDLESS, errors, free_port, job
from support.nodes import Tree
from support.runs import LLAMA, ROOT, TEXT, json_lines, tiny
from support.traces import needs_sandbox

FORGED = "a\nerror: FORGED\rFORGED\x1b[2J\x9b\x85\u202e\u2028\u2069"
AWKWARD = {
    "dash": "-x y",
    "quotes": 'it\'s "$(touch CANARY)" `touch CANARY`; touch CANARY #\\',
    "controls": "-é'!%s\\n\t\x1b\u202e\ntouch CANARY\n\n",
}
pytestmark = pytest.mark.usefixtures("text")


def records(log):
    return [json.loads(line) for line in log.splitlines() if line.startswith("{")]


def error_record(log):
    """It must say what the line says."""
    (record,) = [each for each in records(log) if each["level"] == "error"]
    cause = f" [{record['kind']}]" if record["kind"] else ""
    assert errors(log) == [f"error{cause}: {record['message']}".splitlines()[0]]
    return record


@pytest.mark.parametrize(
    "words",
    [["trian"], ["bench"], ["train", "--lr", "fast"], ["convert", '--no"\\'], ["inspect", FORGED]],
    ids=["command", "subject", "value", "flag", "file"],
)
def test_a_refusal_has_a_record_only_with_json(megalith, words):
    done, plain = megalith(*words, "--json", status=2), megalith(*words, status=2)
    record = error_record(done.stderr)
    assert (record["status"], record["rank"], done.stdout) == (2, None, "")
    assert done.stderr.startswith(plain.stderr) and not records(plain.stderr)


def test_a_prompt_is_not_the_flag(megalith):
    words = ["generate", "--load", "gone", "--prompt"]
    assert not records(megalith(*words, "--json", status=2).stderr)
    assert error_record(megalith(*words, "--", "--json", status=2).stderr)["status"] == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failure_names_its_cause_and_doctor_reads_it(megalith, ranks):
    done = megalith(*job(lr=1e30, train_iters=9, nproc_per_node=ranks), "--json", status=1)
    record = error_record(done.stderr)
    assert (record["kind"], record["status"], done.stdout) == ("non-finite-loss", 1, "")
    alone = "".join(line for line in done.stderr.splitlines(True) if line.startswith("{"))
    for log in (done.stderr, alone):
        found = megalith.json("doctor", "--log", input=log, status=3)
        assert [each["cause"] for each in found["findings"]] == ["non-finite-loss"]
        assert "first_error" not in found


@pytest.mark.parametrize(("ranks", "status"), [(1, 128 + signal.SIGSEGV), (2, 1)])
def test_a_crash_names_its_rank(start, ranks, status):
    run = start([*job(**ENDLESS, nproc_per_node=ranks if ranks > 1 else None), "--json"])
    run.await_training()
    os.kill(run.ranks()[-1] if ranks > 1 else run.pid, signal.SIGSEGV)
    (record,) = records(run.end(status if ranks > 1 else -signal.SIGSEGV))[-1:]
    assert (record["level"], record["rank"], record["status"]) == ("error", ranks - 1, status)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_result_has_the_warnings_of_the_log(megalith, ranks):
    words = job(nproc_per_node=ranks, target_validation_loss=0.001, lr=0.01)
    done = megalith(*words, "--lr", 0.02, "--json")
    warnings = json.loads(done.stdout)["warnings"]
    assert warnings == records(done.stderr)
    assert [each["kind"] for each in warnings] == ["setting-replaced", "target-missed"]
    found = megalith.json("doctor", "--log", input=done.stderr + done.stdout)
    assert not found["findings"] and "first_error" not in found


@pytest.mark.parametrize(
    ("flags", "finished", "reason"),
    [
        ({"exit_interval": 8}, True, "last-step"),
        ({"target_validation_loss": 99, "eval_interval": 2}, True, "target"),
        ({"exit_interval": 3}, False, "exit-interval"),
        ({"exit_duration_in_mins": 1e-9}, False, "time-limit"),
    ],
)
def test_the_result_says_why_the_run_stopped(megalith, flags, finished, reason):
    result = megalith.json(*tiny(**flags))
    assert (result["finished"], result["stop_reason"]) == (finished, reason)
    assert result["train_iters"] == 8


def test_the_result_of_an_interrupted_run(start):
    run = start([*job(**ENDLESS), "--json"])
    run.await_training()
    os.kill(run.pid, signal.SIGTERM)
    result = records(run.end(128 + signal.SIGTERM))[-1]
    assert (result["finished"], result["stop_reason"]) == (False, "signal")


def test_the_manual_lists_the_kinds_of_warning():
    code = "".join(path.read_text() for path in (ROOT / "src").rglob("*.cc"))
    table = (ROOT / "docs/scripts.md").read_text().split("| Kind of warning")[1].split("\n\n")[0]
    listed = re.findall(r"`([a-z][a-z-]+)`", table)
    assert set(re.findall(r'(?:warn_of|log_warning)\(\s*"([^"]+)"', code)) == set(listed)


def assert_unforged(megalith, *words, status=0, env=None):
    done = subprocess.run(
        megalith.command(*words),
        cwd=megalith.folder,
        env={**os.environ, **(env or {})},
        capture_output=True,
        check=False,
    )
    text = done.stdout.decode() + done.stderr.decode()  # As bytes, or \r would become \n.
    assert done.returncode == status, text
    assert "FORGED" in text, text
    assert not [c for c in text if c != "\n" and unicodedata.category(c) in ("Cc", "Cf", "Zl")], (
        text
    )
    assert not re.search(r"^\s*(error: )?FORGED", text, re.MULTILINE), text


def test_no_name_forges_a_line_of_a_command_that_works(megalith, tmp_path):
    data, pairs, run = f"{FORGED}.jsonl", f"{FORGED}pairs.jsonl", f"{FORGED}run"
    (tmp_path / data).write_text(json_lines([{"text": line} for line in TEXT.splitlines()]))
    (tmp_path / pairs).write_text(
        json_lines([{"prompt": FORGED, "completion": "a", FORGED: 1}] * 20)
    )
    (tmp_path / f"{FORGED}.json").write_text('{"gradient_clipping": 2}')
    train = tiny(data_path=data, save=run, seq_length=64)
    for words in [
        [*train, "--print-config", "--deepspeed_config", f"{FORGED}.json"],
        [*train, "--exit-interval", 4, "--profile", f"{FORGED}profile"],
        ["train", "--load", run, "--save", run],
        ["train", "--load", run, "--lora-rank", 2, "--dry-run", "--data-path", pairs],
        ["preprocess", "--input", data, "--output-prefix", FORGED, "--tokenizer-type", "bytes"],
        ["convert", "--load", run, "--save", f"{FORGED}model"],
        ["inspect", f"{FORGED}model"],
        ["run", "--log-dir", f"{FORGED}logs", "--", "true"],
    ]:
        assert_unforged(megalith, *words)


@pytest.mark.parametrize(
    "words",
    [
        [FORGED],
        ["preprocess", "--input", FORGED, "--output-prefix", "o", "--tokenizer-type", "bytes"],
        tiny(data_path=FORGED),
        tiny(data_path="keys.jsonl"),
        tiny(deepspeed_config="keys.json"),
        tiny(lr=FORGED),
        ["train", f"--{FORGED}"],
        ["plan", "--load", FORGED],
        ["eval", "--load", FORGED, "--data-path", "text.txt"],
        ["generate", "--load", FORGED, "--prompt", "a"],
        ["convert", "--load", FORGED, "--save", "o"],
        ["inspect", FORGED],
        ["doctor", "--log", FORGED],
        ["run", "--", FORGED],
        ["bench", "collectives", "--hostfile", FORGED],
        ["trace", "--loader", FORGED],
        ["summary", "--trace-path", FORGED],
        ["loaders", FORGED],
        ["help", FORGED],
    ],
    ids=lambda words: words[0][:10].encode("unicode_escape").decode(),
)
def test_no_name_forges_a_line_of_a_refusal(megalith, tmp_path, words):
    (tmp_path / "keys.jsonl").write_text(json_lines([{FORGED: "a"}]))
    (tmp_path / "keys.json").write_text(json.dumps({"zero_optimization": {"stage": FORGED}}))
    assert_unforged(megalith, *words, status=2)


def test_no_log_or_variable_forges_a_line_of_a_diagnosis(megalith, tmp_path):
    (tmp_path / FORGED).write_text("ValueError: \u202e\x9b\u2028FORGED\nCUDA out of memory\u202e\n")
    assert_unforged(megalith, "doctor", "--log", FORGED, status=3)
    assert_unforged(megalith, "doctor", *tiny(data_path=FORGED + "gone")[1:], status=3)
    assert_unforged(megalith, *tiny(), status=2, env={"RANK": FORGED, "WORLD_SIZE": "2"})
    crash = [sys.executable, "-c", "raise MemoryError"]
    assert_unforged(megalith, "run", "--log-dir", f"{FORGED}logs", "--", *crash, status=1)


@needs_sandbox
def test_no_argument_forges_a_line_of_a_trace(megalith):
    assert_unforged(megalith, "trace", "--output", FORGED, "--", "echo", "b" + FORGED[2:])


@pytest.mark.parametrize("name", ["error: a", "warning: a", '{"level":"error"}'])
def test_a_name_at_the_start_of_a_note_passes_for_nothing_else(megalith, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "a.txt").write_text(TEXT)
    log = megalith(*tiny(data_path=name, save="run")).stderr
    assert f"note: {name}" in log and not re.search("^(error|warning|{)", log, re.MULTILINE)


def test_a_name_is_not_taken_for_the_cause_of_a_failure(megalith, tmp_path):
    name = "a error [disk-full]: b"
    (tmp_path / name).write_text(TEXT)
    stopped = megalith(*tiny(data_path=name, save=name + "1", exit_interval=1))
    refused = megalith(*tiny(load=name + "2"), "--json", status=2)
    failed = megalith(*tiny(save=name + "3", save_iters=0, lr=1e30), "--json", status=1)
    for done, status, causes in [
        (stopped, 0, []),
        (refused, 3, []),
        (failed, 3, ["non-finite-loss"]),
    ]:
        assert name in done.stderr
        log = "".join(f"[rank0]: {line}" for line in (done.stderr + done.stdout).splitlines(True))
        found = megalith.json("doctor", "--log", input=log, status=status)
        assert [each["cause"] for each in found["findings"]] == causes


@pytest.fixture(params=["dash", "bash"])
def paste(request, megalith, tmp_path):
    """Runs what follows a label in a log."""
    (tools := tmp_path / "bin").mkdir()
    (tools / "megalith").symlink_to(megalith.program)

    def run(pattern, log, line="{}", env=None):
        (command,) = re.findall(pattern, log, re.MULTILINE)
        done = subprocess.run(
            [request.param, "-c", line.format(command)],
            cwd=tmp_path,
            env={**os.environ, "PATH": f"{tools}:{os.environ['PATH']}", **(env or {})},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        assert not list(tmp_path.rglob("CANARY"))
        return done

    return run


awkward = pytest.mark.parametrize("name", AWKWARD.values(), ids=AWKWARD)


@awkward
def test_the_commands_to_go_on_to_try_and_to_serve(megalith, tmp_path, paste, name):
    shape = [*LLAMA.split(), "--max-position-embeddings", 128]
    words = tiny(save=name, exit_interval=4, metrics_file="m" + name)
    paste("^to go on: (.*)", megalith(*words, *shape).stderr)
    assert '"iteration":8' in (tmp_path / ("m" + name)).read_text()

    (tmp_path / "q.jsonl").write_text(json_lines([{"prompt": name, "completion": "ok"}] * 4))
    tune = ["--lora-rank", 2, "--data-path", "q.jsonl", "--train-iters", 1, "--split", "1,0,0"]
    log = megalith("train", "--load", name, *tune, "--save", name + name).stderr
    tried = paste("^to try it: (.*)", log, "{} --max-new-tokens 1 --json")
    assert json.loads(tried.stdout)["prompt_tokens"] == len(name.encode()) + (name[-1] != "\n")
    words = paste("^to serve it: megalith (.*)", log, "printf '%s\\0' {}").stdout.split("\0")
    assert words[:2] == ["serve", "--load"] and not words[2].startswith("-")
    assert tmp_path / words[2] == tmp_path / (name + name) / "iter_0000001"


@awkward
def test_the_flags_that_a_refusal_or_a_result_offers(megalith, tmp_path, paste, name):
    words = ["preprocess", "--input", "text.txt", "--tokenizer-type", "bytes"]
    start = shlex.join(["megalith", *words])
    log = megalith(*words, "--output-prefix", name + "/", status=2).stderr
    (tmp_path / name).mkdir()
    report = paste("add a name, as in (.*)", log, start + " --output-prefix {}").stdout
    assert list((tmp_path / name).glob("books*.idx"))

    train = tiny(data_path=None, vocab_size=257, exit_interval=4)
    start = shlex.join(["megalith", *map(str, train)])
    paste("^Train on them with (.*)", report, start + " {} --save run")
    (tmp_path / "run").rename(tmp_path / f"r{name}")
    log = megalith(*tiny(save=f"r{name}"), status=2).stderr
    resumed = paste(r"; use (--load .*) \(without", log, "megalith train {} --json")
    assert json.loads(resumed.stdout)["iteration"] == 8


@awkward
def test_the_command_for_each_host(megalith, tmp_path, paste, name):
    (tmp_path / "hosts").write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    log = megalith(*job(hostfile="hosts", save=name, master_port=free_port()), status=2).stderr
    both = " & ".join(re.findall(r"^  on \S+: (.*)", log, re.MULTILINE)) + " && wait $!"
    assert "ranks: 2" in paste(".+", both).stderr
    assert (tmp_path / name / "iter_0000003").exists()


@awkward
def test_doctors_fix_for_a_stale_lock(megalith, tmp_path, paste, name):
    lock = tmp_path / "extensions" / name / "lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    env = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    paste("run `(rm .*)`\\.$", megalith("doctor", env=env, status=3).stdout)
    assert not lock.exists()


@pytest.mark.parametrize("damage", [b"\0", b"\xe9"], ids=["zero", "latin"])
def test_the_filters_that_mend_a_text(megalith, tmp_path, paste, damage):
    (tmp_path / "bad.txt").write_bytes(TEXT.encode() * 4 + damage + b" ends it.\n")
    log = megalith(*tiny(data_path="bad.txt"), status=2).stderr
    paste("`(.*)`$", log, "{} < bad.txt > good.txt")
    megalith(*tiny(data_path="good.txt"), "--dry-run")


def commands_in_messages():
    """What the sources put between backquotes, with 1 for each field that is filled in."""
    for path in (ROOT / "src").rglob("*.cc"):
        code = re.sub(r"(?m)^\s*//.*", "", path.read_text())
        for text in re.findall(r'"((?:[^"\\\n]|\\.)*)"', re.sub(r'"\n\s*"', "", code)):
            for command in re.findall(r"`([a-z][\w-]* [^`]+)`", text):
                yield re.sub(r"\{[\w:.]*\}", "1", re.sub(r"\\(.)", r"\1", command))


def test_every_quoted_command_parses_and_ours_have_the_flags_that_they_name(megalith):
    commands = {each for each in commands_in_messages() if not each.startswith("if ")}  # Python's.
    assert "git lfs pull" in commands
    for command in commands:
        assert subprocess.run(["dash", "-nc", command], check=False).returncode == 0, command
        program, verb, *rest = command.split(" -- ")[0].split()
        if program == "megalith" and verb not in ("1", "COMMAND", "--version"):
            usage = megalith(verb, "--help").stdout
            assert all(word in usage for word in rest if word.startswith("--")), command


def test_doctors_fixes_for_variables(megalith, tmp_path, paste):
    env = {"CUDA_VISBLE_DEVICES": AWKWARD["quotes"], "MASTER_ADDR;": "a"}
    report = megalith("doctor", env=env, status=3).stdout
    assert "Name it MASTER_ADDR where it is set" in report
    done = paste("Run `(export CUDA.*)`\\.$", report, "{}; printenv CUDA_VISIBLE_DEVICES", env)
    assert done.stdout == AWKWARD["quotes"] + "\n"

    interface = "a;b'$c"
    Tree(tmp_path / "node").interfaces("br-1", interface)
    report = megalith("doctor", "--sysroot", "node", "--nnodes", 2, status=3).stdout
    done = paste("Run `(export NCCL.*)` on every", report, "{}; printenv NCCL_SOCKET_IFNAME")
    assert done.stdout == interface + "\n"
