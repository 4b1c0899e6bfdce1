"""lm-eval through the server, against its own Hugging Face back end and against `eval`."""

import random

import lm_eval
import pytest
from support.published import SMOL
from support.runs import json_lines, rows
from support.serving import serving

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
}
CAPITALS |= {
    "Australia": "Canberra",
    "Bhutan": "Thimphu",
    "Burkina Faso": "Ouagadougou",
    "Palau": "Ngerulmud",
}
CAPITALS |= {"Turkey": "Ankara", "Belize": "Belmopan", "Sri Lanka": "Sri Jayawardenepura Kotte"}


def tasks(path):
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(path)},
        "test_split": "train",
    }
    common |= {"doc_to_text": "{{question}}", "doc_to_target": "{{choices[answer]}}"}
    kinds = {
        "multiple_choice": (
            {"doc_to_choice": "choices", "doc_to_target": "answer"},
            ["acc", "acc_norm"],
        ),
        "loglikelihood": ({"doc_to_target": "{{' ' + choices[answer]}}"}, ["acc", "perplexity"]),
        "loglikelihood_rolling": (
            {"doc_to_target": "question", "doc_to_text": ""},
            ["bits_per_byte"],
        ),
        "generate_until": (
            {
                "generation_kwargs": {
                    "until": [".", ","],
                    "max_gen_toks": 8,
                    "do_sample": False,
                    "temperature": 0,
                }
            },
            ["exact_match"],
        ),
    }
    for kind, (more, metrics) in kinds.items():
        listed = [{"metric": name, "higher_is_better": True} for name in metrics]
        yield common | more | {"task": kind, "output_type": kind, "metric_list": listed}


def test_the_scores_are_those_of_its_own_back_end(megalith):
    draw, questions = random.Random(0), []
    for country, capital in CAPITALS.items():
        choices = sorted({capital, *draw.sample(list(CAPITALS.values()), 3)})
        questions.append(
            {
                "question": f"The capital of {country} is",
                "choices": choices,
                "answer": choices.index(capital),
            }
        )
    (path := megalith.folder / "capitals.jsonl").write_text(json_lines(questions))

    def run(model, /, **arguments):
        return lm_eval.simple_evaluate(
            model, arguments, list(tasks(path)), batch_size=4, device="cpu", bootstrap_iters=0
        )

    theirs = run("hf", pretrained=SMOL, dtype="float32")
    with serving(megalith, "--load", SMOL) as server:
        through = {"base_url": server.url + "/completions"}
        for ours in (
            run("local-completions", **through, model=SMOL),
            run(
                "local-completions",
                **through,
                model=SMOL,
                tokenizer_backend="huggingface",
                num_concurrent=3,
            ),
        ):
            for task, metrics in theirs["results"].items():
                for name, value in metrics.items():
                    assert ours["results"][task][name] == (
                        pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
                    )
            assert [row["resps"] for row in ours["samples"]["generate_until"]] == [
                row["resps"] for row in theirs["samples"]["generate_until"]
            ]

    own = megalith.json(
        "eval",
        "--load",
        SMOL,
        "--data-path",
        path,
        "--chat-template",
        "none",
        "--scores-file",
        "scores",
    )
    expected = theirs["results"]["multiple_choice"]
    assert (own["accuracy"], own["accuracy_norm"]) == pytest.approx(
        (expected["acc,none"], expected["acc_norm,none"])
    )
    for row, sample in zip(
        rows(megalith.folder / "scores"), theirs["samples"]["multiple_choice"], strict=True
    ):
        assert row["log_likelihoods"] == pytest.approx(
            [value for value, _ in sample["filtered_resps"]], abs=1e-3
        )
