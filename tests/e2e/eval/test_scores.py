"""`eval` row by row, against its own packed loss and against `generate`."""

import json
import statistics

import pytest
from support.examples import make_chat_model, turns
from support.runs import json_lines, rows

PAIRS = [
    {"id": n, "prompt": f"Why {n}?" * (1 + n % 3), "completion": "So." * (1 + n % 4)}
    for n in range(20)
]
CHOICES = [["red", "a mill", "é"], ["1 heron", "no", "rain today"], ["x", "clock", "by the bridge"]]
RIGHT = [1, 0, 2]


@pytest.fixture(autouse=True)
def base(megalith, text):
    make_chat_model(megalith)


def evaluate(megalith, data, *flags, name="rows.jsonl", load="base"):
    (megalith.folder / name).write_text(data if isinstance(data, str) else json_lines(data))
    result = megalith.json(
        "eval", "--load", load, "--data-path", name, "--scores-file", "scores", *flags
    )
    return result, rows(megalith.folder / "scores")


def refusal(megalith, data, *flags):
    (megalith.folder / "rows.jsonl").write_text(json_lines(data))
    return megalith.error("eval", "--load", "base", "--data-path", "rows.jsonl", *flags)


@pytest.mark.parametrize(
    "flags", [[], ["--split", "3,1"], ["--train-on-prompt"], ["--chat-template", "none"]]
)
def test_the_rows_add_up_to_the_packed_loss(megalith, flags):
    data = [
        *PAIRS,
        {"messages": turns("A", "b", "C", "d")},
        {"prompt": "A", "completion": "b", "weight": 1},
    ]
    result, scores = evaluate(megalith, data, *flags)
    packed = megalith.json("eval", "--load", "base", "--data-path", "rows.jsonl", *flags)
    assert sum(row["tokens"] for row in scores) == packed["tokens"] == result["tokens"]
    assert -sum(row["log_likelihood"] for row in scores) / packed["tokens"] == pytest.approx(
        packed["loss"], abs=1e-5
    )
    assert result["loss"] == pytest.approx(packed["loss"], abs=1e-5)
    assert all(row["row"] == data[int(row["place"].split()[-1]) - 1] for row in scores)


def test_a_split_gives_the_rows_that_training_held_out(megalith):
    data = [{"prompt": "Nothing counts.", "completion": "x", "weight": 0}] * 3 + PAIRS
    result, _ = evaluate(megalith, data, "--split", "3,1")
    packed = megalith.json("eval", "--load", "base", "--data-path", "rows.jsonl", "--split", "3,1")
    assert result["loss"] == pytest.approx(packed["loss"], abs=1e-5)
    pairs = [{"prompt": f"{n}?", "chosen": "I", "rejected": "No"} for n in range(8)]
    assert evaluate(megalith, pairs, "--split", "3,1")[0]["rows"] == 2
    assert "as a file" in refusal(megalith, [{"text": "a"}] * 9, "--split", "3,1", "--max-rows", 1)


def test_a_second_model_changes_nothing_for_the_first(megalith):
    alone, _ = evaluate(megalith, PAIRS)
    words = "--load base --data-path rows.jsonl --train-on-prompt --chat-template none --save other"
    megalith("train", *words.split())
    assert evaluate(megalith, PAIRS, "--compare", "other")[0]["loss"] == alone["loss"]


def test_long_text_is_cut_into_windows_and_a_long_chat_is_left_out(megalith):
    data = [{"text": "a" * 100}, {"prompt": "a" * 100, "completion": "b"}]
    result, scores = evaluate(megalith, data, "--seq-length", 30)
    assert (result["rows"], scores[0]["tokens"], "tokens" in scores[1]) == (1, 101, False)
    assert "all the rows are too long" in refusal(
        megalith, data[1:], "--seq-length", 30, "--max-rows", 1
    )


def test_every_form_of_multiple_choice_scores_alike(megalith):
    def each(form):
        return [
            {"question": f"Q{n}?", **form(c, r)}
            for n, (c, r) in enumerate(zip(CHOICES, RIGHT, strict=True))
        ]

    result, expected = evaluate(megalith, each(lambda c, r: {"choices": c, "answer": r}))
    assert result["accuracy"] == statistics.mean(
        row["choice"] == r for row, r in zip(expected, RIGHT, strict=True)
    )
    table = "question;A;B;C;answer\r\n" + "".join(
        f"Q{n}?;{';'.join(CHOICES[n])};{'abc'[RIGHT[n]]}\r\n" for n in range(3)
    )
    for data in [
        each(lambda c, r: {"options": c, "answer": c[r]}),
        each(lambda c, r: {"choices": c, "label": str(r + 1)}),
        each(
            lambda c, r: {"choices": {"text": c, "label": ["1", "2", "3"]}, "answerKey": str(r + 1)}
        ),
        each(lambda c, r: {"options": dict(zip("ABC", c, strict=True)), "answer_idx": "ABC"[r]}),
        each(lambda c, r: {**{f"Option {k}": c[i] for i, k in enumerate("ABC")}, "gold": "ABC"[r]}),
        each(
            lambda c, r: {**{f"choice{i + 1}": c[i] for i in range(3)}, "choice4": None, "label": r}
        ),
        table,
    ]:
        _, found = evaluate(megalith, data, name="rows.csv" if data is table else "rows.jsonl")
        for key in ("right_choice", "log_likelihoods"):
            assert [row[key] for row in found] == [row[key] for row in expected]

    # A choice's score is that of the same text as an answer with no end token.
    _, (plain,) = evaluate(megalith, [{"ctx": "He is", "endings": ["in", "out"], "label": 0}])
    ids = [259, *b"He is out"]
    _, (alone,) = evaluate(megalith, [{"input_ids": ids, "labels": [-100] * 6 + ids[6:]}])
    assert plain["log_likelihoods"][1] == pytest.approx(alone["log_likelihood"], abs=1e-4)


def test_an_unclear_answer_is_refused_with_its_row(megalith):
    def questions(*answers):
        return [
            {"question": "?", "choices": ["1", "2", "3"], "answer": answer} for answer in answers
        ]

    assert "could be a choice's text or a choice's number from 0" in refusal(
        megalith, questions("1", "2")
    )
    assert "rows.jsonl, line 2" in refusal(megalith, questions(0, 3))
    assert "as letters" in refusal(megalith, questions(1, 2))
    for gap in ({"C": ""}, {"C": None}, {}):
        row = {"question": "?", "A": "x", "B": "y", **gap, "D": "w", "answer": 2}
        assert "line 1: choice C is empty" in refusal(megalith, [row])


def test_a_sample_keeps_the_answers_of_the_whole_file(megalith):
    data = [{"question": "?", "choices": ["x", "y", "z"], "answer": n} for n in (1, 2, 3)]
    _, scores = evaluate(megalith, data, "--max-rows", 2)
    assert [row["right_choice"] for row in scores] == [0, 1]


def test_preferences_go_by_the_likelihoods_of_their_answers(megalith):
    _, alone = evaluate(
        megalith, [{"prompt": "Who?", "completion": text} for text in ("I", "Nobody at all")]
    )
    result, (pair,) = evaluate(
        megalith, [{"prompt": "Who?", "chosen": "I", "rejected": "Nobody at all"}]
    )
    assert result["margin"] == pytest.approx(
        alone[0]["log_likelihood"] - alone[1]["log_likelihood"], abs=1e-4
    )
    assert result["accuracy"] == pair["accuracy"] == 1


def test_generated_answers_are_scored_and_two_models_compared(megalith):
    data = [{"prompt": f"{n}?", "answer": "Yes" if n % 4 else "No", "n": n} for n in range(8)]
    (megalith.folder / "yes.jsonl").write_text(json_lines(row | {"answer": "Yes"} for row in data))
    words = "--load base --data-path yes.jsonl --split 1 --train-iters 60 --lr 3e-2 --save tuned"
    megalith("train", *words.split())
    flags = [
        "--reward",
        "exact-match",
        "--reward",
        "pattern:^Y",
        "--reward-weights",
        1,
        0.5,
        "--compare",
        "base",
        "--max-new-tokens",
        9,
    ]
    result, scores = evaluate(megalith, data, *flags, load="tuned")
    assert (result["rewards/exact-match"], result["reward"], result["rows"]) == (0.75, 1.25, 8)
    differences = [row["reward"] - row["compare"]["reward"] for row in scores]
    assert result["difference"]["reward"] == pytest.approx(statistics.mean(differences))
    assert result["difference"]["reward_stderr"] == pytest.approx(
        statistics.stdev(differences) / 8**0.5
    )

    words = "--load base --chat --prompt-file rows.jsonl --temperature 0 --max-new-tokens 9 --json"
    generated = [
        json.loads(line) for line in megalith("generate", *words.split()).stdout.split("\n")[:-1]
    ]
    assert [row["row"] for row in generated] == data
    assert [len(row["tokens"]) for row in generated] == [
        row["compare"]["completion_tokens"] for row in scores
    ]

    table = megalith(
        "eval", "--load", "tuned", "--data-path", "rows.jsonl", *flags
    ).stdout.splitlines()
    assert table[0].split() == ["tuned", "base", "difference"]
    assert table[1].split()[:2] == ["reward", "1.2500"]
    losses = megalith.json(
        "eval", "--load", "tuned", "--data-path", "yes.jsonl", "--compare", "base"
    )
    assert losses["difference"]["loss"] == losses["loss"] - losses["compare"]["loss"] < -3


def test_the_scores_never_replace_another_file(megalith):
    assert "something other than scores" in refusal(megalith, PAIRS, "--scores-file", "rows.jsonl")
    assert rows(megalith.folder / "rows.jsonl") == PAIRS
