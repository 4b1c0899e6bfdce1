"""The Python package, over the real program."""

import json
import os
import re
import urllib.request

import megalith as package
import pytest
from support.examples import make_chat_model
from support.runs import ROOT, TINY, contents, json_lines, rows, saved

PAIRS = [{"prompt": f"{n}?", "completion": "No. é", "n": n} for n in range(16)]
GRPO = {
    "load": "base",
    "objective": "grpo",
    "num_generations": 4,
    "max_completion_length": 6,
    "split": [1],
}


@pytest.fixture(autouse=True)
def here(megalith, text, monkeypatch):
    monkeypatch.setenv("MEGALITH", megalith.program)
    monkeypatch.setenv("XDG_CACHE_HOME", str(megalith.folder / "cache"))
    monkeypatch.chdir(megalith.folder)
    make_chat_model(megalith)


def test_the_versions_agree(megalith):
    version = re.search('^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert megalith("--version").stdout.split()[1] == version


def test_rows_train_as_their_file_does(megalith, capsys):
    (megalith.folder / "pairs.jsonl").write_text(json_lines(PAIRS))
    megalith(
        "train",
        "--load",
        "base",
        "--data-path",
        "pairs.jsonl",
        "--epochs",
        2,
        "--lora-rank",
        2,
        "--save",
        "file",
        "--metrics-file",
        "m",
    )
    seen = []
    result = package.train(
        load="base",
        data_path=iter(PAIRS),
        epochs=2,
        lora_rank=2,
        bf16=False,
        seed=None,
        save="-rows",
        callbacks=[seen.append],
    )
    assert result["finished"] and "lm loss" in capsys.readouterr().err
    assert [row.get("loss") for row in seen] == [
        row.get("loss") for row in rows(megalith.folder / "m")
    ]
    ours, theirs = (contents(megalith.folder / name / "last") for name in ("-rows", "file"))
    assert ours["adapter_model.safetensors"] == theirs["adapter_model.safetensors"]
    megalith("train", "--load=-rows", "--save=-rows", "--epochs", 3)  # The rows are still there.


def test_leaving_the_loop_saves_and_a_resume_yields_only_new_rows(megalith):
    flags = TINY | {
        "train_iters": 10**6,
        "load": "run",
        "save": "run",
        "metrics_file": "m",
        "save_iters": 3,
    }
    with package.Training(**flags) as training:
        assert next(row for row in training if row["iteration"] == 5)
    assert (training.result["stop_reason"], training.result["iteration"]) == (
        "signal",
        saved(megalith.folder / "run")[-1],
    )

    def stop_at_seven(row):
        seen.append(row["iteration"])
        if row["iteration"] == 7:
            raise package.StopTraining

    seen = []
    assert not package.train(**flags | {"load": "run/iter_0000003"}, callbacks=[stop_at_seven])[
        "finished"
    ]
    assert seen == [4, 5, 6, 7]


def test_an_error_in_a_callback_still_saves(megalith):
    with pytest.raises(ZeroDivisionError):
        package.train(**TINY | {"train_iters": 10**6}, save="run", callbacks=[lambda row: 1 / 0])
    assert saved(megalith.folder / "run")


def test_a_job_file_keeps_its_own_metrics_file(megalith):
    (megalith.folder / "job.yaml").write_text("{save: run, metrics-file: m, train-iters: 1}")
    seen = []
    package.train(
        config="job.yaml", **GRPO, data_path=PAIRS, reward=lambda n, **_: n, callbacks=[seen.append]
    )
    assert seen == rows(megalith.folder / "m") != []


def test_errors_carry_their_cause():
    with pytest.raises(package.MegalithError, match="use --lr") as refused:
        package.train(learning_rate=0.1)
    assert refused.value.status == 2
    with pytest.raises(package.MegalithError) as failed:
        package.train(**TINY, lr=1e30, clip_grad=0, no_save=True)
    assert (failed.value.kind, failed.value.status) == ("non-finite-loss", 1)
    with pytest.raises(package.MegalithError, match=r"^--packing .* --no-packing"):
        package.train(**TINY, packing=False, report_to="none")
    with pytest.raises(package.MegalithError, match=r"^row 1: choice B is empty"):
        package.evaluate(
            load="base", data_path=[{"question": "?", "A": "x", "B": float("nan"), "answer": "A"}]
        )
    with pytest.raises(package.MegalithError, match="no model"):
        package.serve()


def test_a_function_rewards_two_ranks(megalith):
    def reward(completions, completion_ids, n, prompts, **_):
        assert prompts == [f"{each}?" for each in n] and len(completions) == len(n)
        return [
            None if ids[0] % 5 == 0 else ids[0] + each
            for ids, each in zip(completion_ids, n, strict=True)
        ]

    package.train(
        **GRPO,
        data_path=PAIRS,
        reward=[reward, "pattern:zzzz"],
        train_iters=2,
        nproc_per_node=2,
        log_completions="log",
        save="run",
    )
    logged = rows(megalith.folder / "log")
    assert len(logged) == 32
    for row in logged:
        first, number = row["completion_ids"][0], int(re.search(r"(\d+)\?", row["prompt"])[1])
        assert row["rewards"]["program"] == (None if first % 5 == 0 else first + number)


def test_a_reward_that_raises_is_the_cause_and_the_work_is_saved(megalith):
    def reward(completions, **_):
        scored.extend(completions)
        if len(scored) > 8:
            raise KeyError("mine")
        return map(len, completions)

    scored = []
    with pytest.raises(package.MegalithError, match="the reward reward raised KeyError") as failed:
        package.train(**GRPO, data_path=PAIRS, reward=reward, train_iters=5, save="run")
    assert isinstance(failed.value.__cause__, KeyError)
    assert saved(megalith.folder / "run") == [1]


def test_the_other_commands(megalith):
    assert package.plan(load="base", world_size=2) == megalith.json(
        "plan", "--load", "base", "--world-size", 2
    )
    scores = package.evaluate(
        load="base", data_path=PAIRS, max_new_tokens=1, reward=lambda n, **_: n
    )
    assert scores["reward"] == 7.5

    async def of_two_rows(n, **_):
        return [each if each < 2 else None for each in n]

    scores = package.evaluate(
        load="base", data_path=PAIRS, max_new_tokens=1, reward=of_two_rows, bf16=False
    )
    assert (scores["reward"], scores["rows"]) == (0.5, 2)
    prompts = ["--help\n[a,b]", [{"role": "user", "content": "Hi"}], PAIRS[3]]
    results = package.generate(
        prompts, load="base", max_new_tokens=4, temperature=0, stop=["--json", "[x]"]
    )
    assert (results[0]["prompt_tokens"], results[2]["row"]) == (13, PAIRS[3])
    assert package.generate(PAIRS[3], load="base", max_new_tokens=1)[0]["row"] == PAIRS[3]
    (alone,) = package.generate(prompts[1], load="base", max_new_tokens=4, temperature=0)
    assert alone["text"] == results[1]["text"]
    with package.serve(load="base", port=0, api_key="k") as server:
        body = json.dumps({"messages": prompts[1], "max_tokens": 4, "temperature": 0}).encode()
        request = urllib.request.Request(
            server.url + "/chat/completions", body, {"Authorization": "Bearer k"}
        )
        assert (
            json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
            == results[1]["text"]
        )
    assert not os.path.exists("cache/megalith/rows")
