"""--objective dpo: its rows, layouts and resumes. tests/peers/test_dpo.py compares it with TRL."""

import math
import random

import pytest
from support.examples import make_chat_model, shown, tune, turns
from support.runs import contents, json_lines, latest, resume, rows, steps

DPO = ["--objective", "dpo"]
FIELDS = ["loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/accuracies"]


@pytest.fixture(autouse=True)
def model(megalith, text):
    make_chat_model(megalith)


def pairs(count):
    """A chosen answer is of letters, and a rejected one of digits."""
    lot = random.Random(0)

    def word(signs):
        return "".join(lot.choices(signs, k=lot.randint(1, 9)))

    return [
        {"prompt": word("xyz"), "chosen": word("abc"), "rejected": word("123")}
        for _ in range(count)
    ]


def run(megalith, *flags):
    sizes = ["--seq-length", 128, "--global-batch-size", 4, "--train-iters", 4, "--lr", 1e-3]
    (megalith.folder / "rows.jsonl").write_text(json_lines(pairs(40)))
    return ["train", "--load", "base", "--train-data-path", "rows.jsonl", *DPO, *sizes, *flags]


def numbers(megalith, words):
    result = megalith.json(*words, "--metrics-file", "m")
    plan = megalith.json("plan", *words[1:], "--device", "cpu")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]
    return [row[field] for row in steps(megalith.folder / "m")[1:] for field in FIELDS]


def said(role, value):
    return {"from": role, "value": value}


ONE_TURN = ["(user Q) (assistant [[A)]]", "(user Q) (assistant [[B)]]"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"question": "Q", "chosen_response": "A", "rejected_response": "B", "rejected_rating": 2},
        {"prompt": turns("Q"), "chosen": turns("Q", "A")[1:], "rejected": turns("Q", "B")[1:]},
        {"chosen": turns("Q", "A"), "rejected": turns("Q", "B")},
        {"chosen": turns("Q", "A"), "rejected": turns("Q", "B"), "messages": turns("Q", "A")},
        {"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B")}
        | {"messages": turns("Q", "A"), "score_chosen": 8},
        {"conversations": [said("human", "Q")]}
        | {"chosen": said("gpt", "A"), "rejected": said("gpt", "B")},
    ],
)
def test_each_form_of_row_gives_the_same_pair(megalith, row):
    assert shown(megalith, [row], *DPO) == ONE_TURN


def test_answers_may_differ_only_in_a_tool_call(megalith):
    def chat(name):
        call = {"type": "function", "function": {"name": name, "arguments": {}}}
        middle = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
        return [*turns("Q"), *middle, {"role": "assistant", "content": "Done."}]

    both = shown(megalith, [{"chosen": chat("good"), "rejected": chat("bad")}], *DPO)
    for name, text in zip(["good", "bad"], both, strict=True):
        assert name in text.split("[[")[1].split("]]")[0]


def test_what_both_answers_share_never_counts(megalith):
    row = {"chosen": turns("Q", "A", "R", "C"), "rejected": turns("Q", "A", "R", "D")}
    start = "(user Q) (assistant A) (user R) (assistant "
    assert shown(megalith, [row], *DPO) == [start + "[[C)]]", start + "[[D)]]"]
    row = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    start = "«<s>»The sky is"
    assert shown(megalith, [row], *DPO) == [start + "[[ blue.$]]", start + "[[ green.$]]"]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (pairs(1)[0], [], "`megalith train --objective dpo`"),
        ({"prompt": "Q", "chosen": "A"}, DPO, 'line 1: --objective dpo needs a "chosen" and a'),
        ({"chosen": "A", "rejected": "B"}, DPO, "has no prompt"),
        ({"context": "Q", "chosen": "The a", "rejected": "The b"}, DPO, '"context" and no prompt'),
        ({"chosen": turns("Q", "A"), "rejected": turns("R", "B")}, DPO, "the same prompt"),
        ({"messages": turns("Q", "A"), "chosen": "A", "rejected": "B"}, DPO, "ends with an answer"),
        (pairs(1)[0] | {"reasoning": "Why not."}, DPO, "belongs to neither"),
        (pairs(1)[0], [*DPO, "--examples-version", 1], "does not go with --objective dpo"),
        (pairs(1)[0] | {"weight": 2}, DPO, "would weight this pair"),
        (pairs(1)[0], [*DPO, "--train-on-prompt"], "does not go with --objective dpo"),
        (pairs(1)[0], [*DPO, "--seq-length", 32], "no training example fits"),
    ],
)
def test_what_dpo_cannot_take_is_refused(megalith, row, flags, message):
    assert message in megalith.error(*tune(megalith, [row], *flags))


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 4]], ids=["full", "lora"])
def test_it_starts_at_ln_2_and_learns_held_out_pairs(megalith, lora):
    (megalith.folder / "held.jsonl").write_text(json_lines(pairs(60)[40:]))
    flags = ["--train-iters", 20, "--valid-data-path", "held.jsonl", "--metrics-file", "m"]
    megalith(*run(megalith, *flags, *lora))
    start, first, *_, last = rows(megalith.folder / "m")
    assert start["validation_loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["rewards/chosen"] == first["rewards/rejected"] == first["rewards/accuracies"] == 0
    assert last["validation_rewards/accuracies"] > 0.9 and last["validation_loss"] < first["loss"]


@pytest.mark.parametrize(
    "layout",
    [
        "--micro-batch-size 1 --recompute-granularity full",
        "--nproc-per-node 2 --zero-stage 3",
        "--nproc-per-node 2 --tensor-model-parallel-size 2 --sequence-parallel",
        "--nproc-per-node 4 --pipeline-model-parallel-size 2 --micro-batch-size 1",
    ],
)
def test_layouts_match_one_process_and_their_plan(megalith, layout):
    alone = numbers(megalith, run(megalith))
    spread = numbers(megalith, run(megalith, *layout.split()))
    assert spread == pytest.approx(alone, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 4]], ids=["full", "lora"])
def test_a_resume_keeps_the_first_reference_or_is_refused(megalith, lora):
    megalith(*run(megalith, *lora, "--save", "whole"))
    megalith(*run(megalith, *lora, "--save", "run", "--exit-interval", 2))
    reference = latest(megalith.folder / "run") / "dpo_reference.dat"
    megalith("inspect", "run")
    assert "give that again" in megalith.error(*resume(), "--finetune")
    megalith(*resume())
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))

    (megalith.folder / "held.jsonl").write_text(json_lines(pairs(3)))
    again = ["train", "--load", reference.parent, "--no-save"]
    other = ["--train-data-path", "rows.jsonl", "--valid-data-path", "held.jsonl"]
    assert "is for other training, validation or test pairs" in megalith.error(*again, *other)
    reference.write_bytes(reference.read_bytes()[:-1] + b"\1")
    assert "dpo_reference.dat does not match its checksum" in megalith.error(*again)


def test_dpo_on_a_tuned_run_is_a_new_run(megalith):
    megalith(*tune(megalith, [{"prompt": "Q", "completion": "A"}], "--save", "sft", name="a.jsonl"))
    (megalith.folder / "pairs.jsonl").write_text(json_lines(pairs(8)))
    words = ["--load", "sft", "--train-data-path", "pairs.jsonl", *DPO, "--no-save"]
    assert megalith.json("train", *words)["loss"] == pytest.approx(math.log(2), abs=1e-6)
