"""--objective grpo: rows, rewards, layouts and resumes. tests/peers/test_grpo.py has TRL."""

import os
import signal
import sys
import time

import pytest
from support.examples import make_chat_model, shown, tune, turns
from support.runs import (
    contents,
    json_lines,
    latest,
    resume,
    rows,
    running,
    saved,
    steps,
    untimed_rows,
)

GRPO = ["--objective", "grpo"]
LETTERS = ["--reward", "pattern:^[a-z]"]
PROGRAM = """
import json, os, sys, time
open("starts", "a").write(f"{os.getpid()}\\n")
for request in map(json.loads, sys.stdin):
    reply = json.dumps({"id": request["id"], "reward": request["completion_ids"][0] % 3})
    if request["id"] == 17 and os.path.exists("fault"):
        exec(open("fault").read())
    open("requests", "a").write(json.dumps(request) + "\\n")
    print(reply)
"""
MINE = ["--reward", f"{sys.executable} 'my reward.py'"]


@pytest.fixture(autouse=True)
def model(megalith, text):
    make_chat_model(megalith)
    (megalith.folder / "my reward.py").write_text(PROGRAM)
    prompts = [{"prompt": f"Say something about the number {n}.", "n": n} for n in range(40)]
    (megalith.folder / "prompts.jsonl").write_text(json_lines(prompts))


def run(*flags):
    sizes = ["--max-completion-length", 6, "--train-iters", 4, "--lr", 1e-3, "--split", "4,1"]
    return ["train", "--load", "base", "--data-path", "prompts.jsonl", *GRPO, *sizes, *flags]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "answer": "7"},
        {"question": "Q", "solution": "Think of 3.", "answer": 7},
        {"prompt": turns("Q"), "ground_truth": "7"},
        {"prompt": turns("Q"), "reward_model": {"style": "rule", "ground_truth": "7"}},
        {"messages": turns("Q", "7")},
    ],
)
def test_each_form_of_row_gives_the_same_prompt_and_answer(megalith, row):
    flags = [*GRPO, "--reward", "exact-match"]
    assert shown(megalith, [row], *flags) == ["(user Q) (assistant"]
    assert (
        "its answer: 7\n"
        in megalith(*run(*flags, "--data-path", "rows.jsonl", "--split", 1, "--dry-run")).stdout
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a reward"),
        (["--reward", "exact_match"], "A reward is exact-match, final-number"),
        (["--reward", "cat | cat", "--dry-run"], "put a pipeline"),
        ([*LETTERS, "--completion-key", "anwser"], "among [prompt, n]"),
        (["--reward", "pattern:(a"], "is no regular expression"),
        (
            ["--reward", "final-number"],
            "prompts.jsonl, line 1: --reward final-number needs an answer",
        ),
        ([*LETTERS, "--reward-weights", 1, 2], "give one for each"),
        ([*LETTERS, "--global-batch-size", 12], "whole groups of --num-generations 8"),
        ([*LETTERS, "--seq-length", 16], "every training prompt has over 10 tokens"),
        ([*LETTERS, "--tensor-model-parallel-size", 2, "--nproc-per-node", 2], "does not go with"),
        ([*LETTERS, "--objective", "sft"], "only GRPO takes a --reward"),
    ],
)
def test_what_grpo_cannot_take_is_refused(megalith, flags, message):
    assert message in megalith.error(*run(*flags))


def test_an_answer_that_the_prompt_begins_is_not_dropped_in_silence(megalith):
    words = tune(megalith, [{"prompt": turns("Q", "Step 1:"), "answer": "7"}], *GRPO, *LETTERS)
    assert "line 1: the prompt ends with an assistant's message" in megalith.error(*words)


@pytest.mark.parametrize(
    "lora", [[], ["--lora-rank", 8, "--lora-trainable-tokens", "all"]], ids=["full", "lora"]
)
def test_it_raises_the_held_out_reward(megalith, lora):
    flags = [
        "--train-iters",
        40,
        "--lr",
        0.02,
        "--global-batch-size",
        32,
        "--max-completion-length",
        2,
    ]
    result = megalith.json(
        *run(*LETTERS, *flags, *lora, "--metrics-file", "m", "--keep-best", "--save", "run")
    )
    first = rows(megalith.folder / "m")[0]
    assert first["iteration"] == 0 and first["validation_reward"] < 0.5
    assert result["validation_reward"] > 0.8 and result["best_validation_loss"] < -0.8


@pytest.mark.parametrize(
    "layout",
    [
        "--micro-batch-size 1 --sampling-batch-size 3 --recompute-granularity full",
        "--nproc-per-node 2 --zero-stage 1",
        "--nproc-per-node 4 --zero-stage 3 --offload-param",
    ],
)
def test_layouts_sample_and_learn_as_one_process_does(megalith, layout):
    def outcome(*flags):
        # Many tokens end a completion, so that the ranks' completions differ in length.
        words = run(*MINE, "--global-batch-size", 8, "--max-completion-length", 30, *flags)
        plan = megalith.json("plan", *words[1:], "--device", "cpu", "--no-save")
        result = megalith.json(*words, "--no-save", "--metrics-file", "m", "--log-completions", "c")
        for used, rank in zip(result["peak_bytes"], plan["ranks"], strict=True):
            assert used <= rank["peak_bytes"]
        metrics = [
            value for row in untimed_rows(megalith.folder / "m") for _, value in sorted(row.items())
        ]
        return rows(megalith.folder / "c"), metrics

    ends = {"eos_token_id": list(range(200, 220))}
    (megalith.folder / "base/generation_config.json").write_text(json_lines([ends]))
    (completions, metrics), spread = outcome(), outcome(*layout.split())
    assert len({len(row["completion_ids"]) for row in completions}) > 5
    assert spread[0] == completions and spread[1] == pytest.approx(metrics, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 4, "--bf16"]], ids=["full", "lora"])
def test_a_resume_reaches_the_same_bits_and_starts_no_program_unasked(megalith, flags):
    rewards = [*MINE, *LETTERS]
    words = run(*rewards, "--reward-weights", 1, 0.25, *flags)
    megalith(*words, "--save", "whole", "--log-completions", "all")
    log = megalith(*words, "--save", "run", "--log-completions", "c", "--exit-interval", 2).stderr
    assert "--reward 'pattern:^[a-z]'" in log.split("to go on:")[1]
    assert "a checkpoint never starts one" in megalith.error(*resume())
    assert len((megalith.folder / "starts").read_text().split()) == 2
    assert "would repeat some prompts" in megalith.error(
        *resume(), *rewards, "--num-generations", 4
    )
    megalith(*resume(), *rewards, "--log-completions", "c")
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))
    assert rows(megalith.folder / "c") == rows(megalith.folder / "all")
    for row in rows(megalith.folder / "c"):
        assert row["reward"] == row["completion_ids"][0] % 3 + 0.25 * row["rewards"]["pattern"]


def test_a_program_gets_the_whole_row_however_long(megalith):
    row = {"prompt": "Q", "tests": ["a\nb", {"x": 1.5}], "padding": "é" * 100_000}
    (megalith.folder / "prompts.jsonl").write_text(json_lines([row], indent=1).join("[]"))
    megalith(*run(*MINE, "--split", 1, "--train-iters", 1, "--no-save"))
    requests = rows(megalith.folder / "requests")
    assert [request["row"] for request in requests] == [row] * 8
    assert requests[0]["prompt"].endswith("user\nQ<|im_end|>\n<|im_start|>assistant\n")


def is_running(pid):
    try:
        return "\nState:\tZ" not in open(f"/proc/{pid}/status").read()
    except OSError:
        return False


@pytest.mark.parametrize(
    ("fault", "message", "ranks"),
    [
        ("1 / 0", "ended with status 1", 1),
        ("time.sleep(999)", "has given no reply for 3 s", 1),
        ("print('checking')", "wrote checking, which is no reply", 1),
        ("print(reply)", "whose id awaits no reply", 1),
        ("os.remove('fault') or sys.exit(3)", "ended with status", 2),
    ],
)
def test_a_reward_that_fails_stops_the_run_with_its_work_saved(megalith, fault, message, ranks):
    (megalith.folder / "fault").write_text(fault)
    flags = ["--split", 1, "--reward-timeout", 3, "--save", "run", "--nproc-per-node", ranks]
    error = megalith.error(*run(*MINE, *flags), status=1)
    assert message in error and "run/iter_0000002" in error
    assert saved(megalith.folder / "run") == [2]
    assert not any(map(is_running, (megalith.folder / "starts").read_text().split()))


def test_a_slow_reward_on_one_rank_does_not_time_the_other_out(megalith):
    (megalith.folder / "fault").write_text("os.remove('fault') or time.sleep(5)")
    (megalith.folder / "my reward.py").write_text(
        PROGRAM.replace("17 and", "17 and first and").replace(
            "for request", "first = open('starts').readline() == f'{os.getpid()}\\n'\nfor request"
        )
    )
    flags = [
        "--split",
        1,
        "--nproc-per-node",
        2,
        "--distributed-timeout-minutes",
        0.05,
        "--no-save",
    ]
    assert megalith.json(*run(*MINE, *flags))["finished"]
    assert not (megalith.folder / "fault").exists()


def test_rewards_see_the_end_of_reasoning_even_if_it_is_a_special_token(megalith):
    flags = ["--add-special-tokens", "</think>", "--temperature", 100, "--global-batch-size", 128]
    megalith(*run("--reward", "pattern:</think>", *flags, "--no-save", "--log-completions", "c"))
    logged = rows(megalith.folder / "c")
    assert any(row["reward"] for row in logged)
    assert all(row["reward"] == (262 in row["completion_ids"]) for row in logged)


def test_a_signal_ends_the_wait_for_a_reward(megalith):
    (megalith.folder / "fault").write_text("open('waits', 'w') and time.sleep(999)")
    with running(megalith, *run(*MINE, "--split", 1, "--save", "run")) as process:
        while not (megalith.folder / "waits").exists() and process.poll() is None:
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    assert saved(megalith.folder / "run") == [2]


def test_rewards_that_never_differ_are_reported(megalith):
    done = megalith(*run("--reward", "pattern:never this", "--no-save", "--metrics-file", "m"))
    assert "GRPO learns only from their differences" in done.stderr
    assert {row["grad_norm"] for row in steps(megalith.folder / "m")} == {0}
