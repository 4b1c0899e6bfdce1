"""Tuning on examples: how they are read, what counts, how they are packed, and the defaults."""

import csv
import gzip
import io
import json
import os
import random
import re
import subprocess

import pytest
from support.runs import (
    SENTENCES,
    contents,
    json_lines,
    latest,
    resume,
    rows,
    steps,
    tiny,
    untimed_rows,
)

END = 256  # Of the bytes tokenizer.
ROTARY = {"position_embedding_type": "rope"}
KEYS = ["--prompt-key", "q", "--completion-key", "a"]
CHATML = ["--chat-template", "chatml", "--add-special-tokens", "<|im_start|>", "<|im_end|>"]


def make_pairs(count):
    pick = random.Random(1)
    odd = ['Say "yes", or no; why?', "Two\nlines", "Café\tcrème", "<|endoftext|>"]
    return [
        (pick.choice(odd + SENTENCES).strip(), pick.choice(SENTENCES)[: 4 + i % 25].strip())
        for i in range(count)
    ]


PAIRS = make_pairs(40)
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]


def lines(objects):
    return json_lines(objects, ensure_ascii=False)


def table(objects, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, objects[0], **{"lineterminator": "\n", **options})
    writer.writeheader()
    writer.writerows(objects)
    return out.getvalue()


def as_ids(prompt, answer):
    before, after = [*(prompt + "\n").encode()], [*answer.encode(), END]
    return {"input_ids": before + after, "labels": [-100] * len(before) + after}


def write(megalith, name, content):
    (megalith.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def make_base(megalith, **changes):
    """Its weights are large, so that a token that sees the wrong things shows in the loss."""
    still = {"hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.3}
    megalith(*tiny(save="base", train_iters=1, max_position_embeddings=256, **still, **changes))
    write(megalith, "pairs.jsonl", lines(ROWS))


@pytest.fixture
def base(megalith, text):
    make_base(megalith)


def tune(*flags, data="pairs.jsonl"):
    return ["train", "--load", "base", "--finetune", "--data-path", data, *flags]


def history(megalith, *flags, **options):
    (megalith.folder / "metrics").unlink(missing_ok=True)
    megalith(*tune("--metrics-file", "metrics", *flags, **options))
    return untimed_rows(megalith.folder / "metrics")


def evaluate(megalith, data, *flags):
    return megalith.json("eval", "--load", "base", "--data-path", data, *flags)


def test_the_same_examples_train_identically_however_they_are_saved(megalith, base):
    extra = [{"id": i, **row, "score": float("nan")} for i, row in enumerate(ROWS)]
    turns = [[("user", "human", q), ("assistant", "gpt", a)] for q, a in PAIRS]
    chats = [[{"role": role, "content": text} for role, _, text in turn] for turn in turns]
    files = {
        "marked.jsonl": "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n"),
        "extra.jsonl.gz": gzip.compress(lines(extra).encode()),
        "list.json": json.dumps(ROWS, indent=2).encode("utf-16"),
        "plain.csv": table(ROWS),
        "excel.csv": "\ufeffsep=;\r\n" + table(extra, delimiter=";").replace("\n", "\r\n"),
        "titled.csv": "Examples, 2024\n\n" + table(ROWS, quoting=csv.QUOTE_ALL) + ",\n\n",
        "unicode.tsv": table(ROWS, delimiter="\t").encode("utf-16"),
        "alpaca.jsonl": lines({"instruction": q, "input": "", "output": a} for q, a in PAIRS),
        "messages.jsonl": lines({"messages": chat} for chat in chats),
        "trl.jsonl": lines({"prompt": chat[:1], "completion": chat[1:]} for chat in chats),
        "sharegpt.jsonl": lines(
            {"conversations": [{"from": who, "value": text} for _, who, text in turn]}
            for turn in turns
        ),
        "ids.jsonl": lines(as_ids(*pair) for pair in PAIRS),
        "ids.csv": table([as_ids(*pair) for pair in PAIRS]),
    }
    expected = history(megalith)
    assert len(expected) > 2 and "validation_loss" in expected[-1]
    for name, content in files.items():
        assert history(megalith, data=write(megalith, name, content)) == expected, name
    named = lines({"q": q, "a": a, "text": "not this"} for q, a in PAIRS)
    assert history(megalith, *KEYS, data=write(megalith, "named.jsonl", named)) == expected


GOOD = lines(ROWS[:1])
BROKEN = [
    ("a.jsonl", GOOD + '\n{"prompt": "x", "completion": "y\n' + GOOD, "a.jsonl, line 3: .*cut off"),
    ("a.jsonl", GOOD + '{"prompt": "x" "completion": "y"}\n', "a.jsonl, line 2: .*not valid JSON"),
    ("a.jsonl", GOOD * 2 + '{"prompt": "x", "completion": null}', 'line 3: .*for "completion"'),
    ("a.jsonl", GOOD + '{"prompt": {"a": 1}, "completion": "y"}', 'line 2: "prompt" is .* text'),
    ("a.jsonl", GOOD + '{"messages": [{"role": "user"}]}', 'line 2: "content" is null'),
    ("a.jsonl", GOOD + '{"input_ids": [1, 257]}', 'line 2: "input_ids" holds 257'),
    ("a.jsonl", '{"input_ids": [1, 2], "labels": [2]}', 'line 1: "labels" has 1 entries'),
    ("a.jsonl", GOOD.encode() + b'{"prompt": "\xe9", "completion": ""}', "line 2: .*not UTF-8"),
    ("a.jsonl", '{"q": "x", "a": "y"}', r"line 1: .*\[q, a\].*--prompt-key and --completion-key"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": "x"}]}', "no row of a.jsonl has an"),
    ("a.csv", 'prompt,completion\n"x\ny",z\nx,y,z\n', "a.csv, line 4: the row has 3 cells"),
    ("a.csv", 'prompt,completion\nx,y\nx,"y\nx,y\n', "a.csv, line 3: a quoted cell"),
    ("a.csv", "prompt,completion\nx,y\nx\n", 'a.csv, line 3: .*for "completion"'),
    ("a.csv", "prompt,completion\n", "a.csv holds no examples"),
    ("a b.parquet", b"PAR1\x15\x04", "a b.parquet is damaged or cut short"),
]


def test_a_broken_row_is_named_by_file_and_line(megalith, base):
    for name, content, pattern in BROKEN:
        assert re.search(pattern, megalith.error(*tune(data=write(megalith, name, content))))
    assert "keep one" in megalith.error(*tune("--epochs", 1, "--train-iters", 2))
    assert "fits in --seq-length 4" in megalith.error(*tune("--seq-length", 4))


def test_an_empty_cell_draws_a_warning(megalith, base):
    data = write(megalith, "a.csv", "prompt,completion\nx,y\nx,\n ,y\n")
    log = megalith("eval", "--load", "base", "--data-path", data).stderr
    assert re.search("warning: a.csv: .*empty prompt or answer.*: 2, the first on line 3", log)
    assert "empty prompt" not in megalith(*tune()).stderr


def test_only_answers_and_the_end_token_count(megalith, base):
    answers = sum(len(answer.encode()) + 1 for _, answer in PAIRS)
    assert evaluate(megalith, "pairs.jsonl")["tokens"] == answers
    whole = evaluate(megalith, "pairs.jsonl", "--train-on-prompt")
    assert whole["tokens"] == answers + sum(len(prompt.encode()) for prompt, _ in PAIRS)
    texts = write(megalith, "texts.jsonl", lines({"text": f"{q}\n{a}"} for q, a in PAIRS))
    assert evaluate(megalith, texts, "--data-kind", "examples") == whole
    # Text that is too long is divided, and loses no label.
    pieces = evaluate(megalith, texts, "--data-kind", "examples", "--seq-length", 8)
    assert pieces["tokens"] == whole["tokens"]


@pytest.mark.parametrize("model", [{}, ROTARY], ids=["learned", "rotary"])
def test_packing_and_accumulation_do_not_change_the_loss(megalith, text, model):
    make_base(megalith, **model)
    packed = evaluate(megalith, "pairs.jsonl", "--seq-length", 256)
    assert packed == pytest.approx(evaluate(megalith, "pairs.jsonl", "--no-packing"), rel=1e-5)

    def run(*flags):  # Each step is one whole epoch.
        common = ["--split", "1,0,0", "--epochs", 3, "--lr", 0.01]
        return [(row["loss"], row["grad_norm"]) for row in history(megalith, *common, *flags)]

    expected = run("--no-packing", "--global-batch-size", 40)
    assert expected[0][0] == pytest.approx(packed["loss"], rel=1e-5)
    assert expected[2][0] < expected[0][0] - 0.1
    long_rows = ["--seq-length", 256, "--global-batch-size", 12]
    for flags in ([], ["--micro-batch-size", 1], ["--nproc-per-node", 2]):
        assert run(*long_rows, *flags) == [pytest.approx(row, rel=2e-5) for row in expected]


def test_the_start_says_what_it_chose_and_found(megalith, base):
    odd = [
        {"prompt": "Colour\x1b[31m?", "completion": "Red.\nOr so."},
        {"prompt": "p" * 100, "completion": "never reached"},
        {"prompt": "Go on.", "completion": "c" * 100},
    ]
    data = write(megalith, "odd.jsonl", lines(odd + ROWS[:37]))
    log = megalith(*tune("--seq-length", 80, "--holdout", "tail", data=data)).stderr
    assert re.search(
        r"defaults for tuning: --split 95,5,0 --epochs 1 --(fp32|bf16) --global-batch-size \d+ "
        r"--lr 2e-05 --eval-interval 10\n",
        log,
    )
    assert re.search(r"training data: 36 examples, [\d,]+ tokens, \d+ counted, .*efficiency", log)
    assert "validation data: 2 examples" in log
    assert re.search("2 training examples are too long.*: 2 left out whole", log)
    assert r"Colour\x1B[31m?\n[[Red.\nOr so.<|endoftext|>]]".lower() in log.lower()
    assert "\x1b" not in log
    assert "warning: the run has only" in log
    assert "the run has only" not in megalith(*tune("--epochs", 10)).stderr


def test_a_short_run_in_fp16_is_not_spent_on_finding_the_loss_scale(megalith, base):
    taken = [row for row in history(megalith, "--fp16", "--epochs", 4) if "skipped" in row]
    assert taken[0]["loss_scale"] == 65536
    assert sum(row["skipped"] for row in taken) < len(taken) / 2
    assert history(megalith, "--fp16", "--initial-loss-scale", 8)[1]["loss_scale"] == 8


def test_validation_is_the_whole_held_out_set_each_time(megalith, base):
    write(megalith, "held.jsonl", lines(ROWS[20:]))
    expected = evaluate(megalith, "held.jsonl")["loss"]
    frozen = ["--lr", 0, "--eval-interval", 1, "--train-iters", 3, "--global-batch-size", 3]
    each = ["--train-data-path", "pairs.jsonl", "--valid-data-path", "held.jsonl"]
    halves = ["--split", "1,1", "--holdout", "tail"]
    megalith(*tune()[:-2], *each, *frozen, "--metrics-file", "each")
    for found in (rows(megalith.folder / "each"), history(megalith, *halves, *frozen)):
        losses = [row["validation_loss"] for row in found if "validation_loss" in row]
        assert losses == pytest.approx([expected] * 4, rel=1e-5)


@pytest.mark.parametrize("flags", [[], CHATML], ids=["plain", "chat"])
def test_a_resume_is_exact_across_the_end_of_an_epoch(megalith, base, flags):
    named = write(megalith, "named.jsonl", lines({"q": q, "a": a} for q, a in PAIRS))
    command = tune(*KEYS, *flags, "--epochs", 2.5, "--hidden-dropout", 0.1, data=named)
    megalith(*command, "--save", "whole", "--metrics-file", "whole.jsonl")
    count = len(steps(megalith.folder / "whole.jsonl"))
    assert count >= 5
    megalith(*command, "--save", "run", "--metrics-file", "run.jsonl", "--exit-interval", 1)
    log = megalith(*resume(), "--metrics-file", "run.jsonl").stderr
    assert "differs" not in log and "changed" not in log
    folder = megalith.folder
    assert untimed_rows(folder / "run.jsonl") == untimed_rows(folder / "whole.jsonl")
    assert contents(latest(folder / "run")) == contents(latest(folder / "whole"))
    assert megalith.json(*resume(), "--epochs", 5)["iteration"] > count


def test_a_chosen_format_is_saved_with_its_tokens_and_its_end(megalith, base):
    megalith(*tune(*CHATML, "--save", "run"))
    folder = latest(megalith.folder / "run")
    config = json.loads((folder / "config.json").read_text())
    assert config["vocab_size"] == 259
    for settings in (config, json.loads((folder / "generation_config.json").read_text())):
        assert sorted(settings["eos_token_id"]) == [END, 258]
    command = ["eval", "--load", "run", "--data-path", "pairs.jsonl"]
    assert megalith.json(*command) == megalith.json(*command, *CHATML[:2])
    assert megalith.json(*command) != megalith.json(*command, "--chat-template", "none")


ODD_PROMPT = '--it\'s $(false) \\n "é"\t\x1b1!'


@pytest.mark.parametrize(
    ("prompt", "flags", "expected"),
    [
        (ODD_PROMPT, [], ["--prompt", ODD_PROMPT + "\n"]),
        ("It's $5?", CHATML, ["--chat", "--prompt", "It's $5?"]),
        ("long " * 300, [], ["--prompt", "Hello"]),
    ],
    ids=["plain", "chat", "long"],
)
def test_the_command_to_try_asks_as_an_example_did(megalith, base, prompt, flags, expected):
    data = write(megalith, "a.jsonl", lines([{"prompt": prompt, "completion": "x"}, *ROWS[:4]]))
    log = megalith(*tune(*flags, "--save", "run", data=data)).stderr
    (command,) = re.findall("^to try it: megalith (.*)", log, re.MULTILINE)
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"], text=True)
    assert words.split("\0")[3:-1] == expected


def test_rows_of_text_stay_documents_unless_asked(megalith, base):
    both = [{"instruction": q, "output": a, "text": f"{q} {a}"} for q, a in PAIRS]
    data = write(megalith, "both.jsonl", lines(both))
    short = ["--seq-length", 16, "--micro-batch-size", 4]
    log = megalith(*tune(*short, "--train-iters", 2, "--save", "run", data=data)).stderr
    assert "sequences" in log and "--data-kind examples" in log and "defaults for" not in log
    assert "sequences" in megalith(*resume(), "--epochs", 1).stderr
    assert history(megalith, "--epochs", 1, data=data) == history(megalith)


def test_epochs_of_documents(megalith, text):
    samples = len(text.read_bytes()) // 32
    done = megalith.json(*tiny(train_iters=None, epochs=0.5, split="1,0,0", micro_batch_size=16))
    assert done["iteration"] == samples // 32


def test_ready_ids_need_no_tokenizer(megalith):
    write(megalith, "ids.jsonl", lines({"input_ids": [*range(i, i + 32)]} for i in range(8)))
    command = tiny(data_path="ids.jsonl", vocab_size=40, train_iters=None, seq_length=None)
    log = megalith(*command, "--max-position-embeddings", 32).stderr
    assert "8 examples, 256 tokens, 248 counted, in 8 rows of 32" in log
    assert "tokenizer" not in log


def test_a_plan_takes_the_run_s_defaults_with_or_without_the_data(megalith, base):
    flags = [*tune("--epochs", 1, "--device", "cpu")[1:]]
    used = megalith.json("train", *flags)["peak_bytes"]
    assert [rank["peak_bytes"] for rank in megalith.json("plan", *flags)["ranks"]] == used
    (megalith.folder / "pairs.jsonl").unlink()
    assert "not here" in megalith("plan", *flags).stderr
    assert "--bf16" in megalith("plan", *flags[:-2]).stderr


def test_a_deepspeed_config_that_leaves_all_open_may_be_a_pipe(megalith, base):
    offload = {"device": "cpu", "pin_memory": True}
    config = {
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "offload_optimizer": offload, "offload_param": offload},
        "gradient_clipping": "auto",
    }
    out, into = os.pipe()
    os.write(into, json.dumps(config).encode())
    os.close(into)
    flags = ["--deepspeed_config", f"/dev/fd/{out}", "--nproc-per-node", 2]
    sharded = megalith.json(*tune(*flags), pass_fds=[out])
    os.close(out)
    alone = megalith.json(*tune())
    assert sharded["validation_loss"] == pytest.approx(alone["validation_loss"], rel=1e-5)
    off = write(megalith, "off.json", json.dumps({"bf16": {"enabled": False}}))
    assert "--bf16" not in megalith("plan", *tune("--deepspeed_config", off)[1:]).stderr


def test_a_system_field_lists_in_cells_and_weights_say_what_messages_would(megalith, text):
    make_base(megalith)
    talk = [("system", "Brief."), ("user", "Who?"), ("assistant", "Me."), ("user", "Why?")]
    talk = [{"role": role, "content": said} for role, said in [*talk, ("assistant", "So.")]]
    alpaca = {"system": "Brief.", "history": '[["Who?", "Me."]]', "instruction": "Why?"}
    cells = {
        "system": "Brief.",
        "prompt": json.dumps(talk[1:4]),
        "completion": json.dumps(talk[4:]),
    }

    def score(name, content):
        return megalith.json(
            "eval", "--load", "base", "--data-path", write(megalith, name, content)
        )

    both = score("a.jsonl", lines([{"messages": talk}]))
    assert score("a.jsonl", lines([{"system": "Brief.", "messages": talk[1:]}])) == both
    assert score("a.csv", table([{**alpaca, "output": "So."}])) == both
    last = score("a.csv", table([cells]))
    talk[2]["weight"] = 0
    assert score("a.jsonl", lines([{"messages": talk}])) == last
    assert (both["tokens"], last["tokens"]) == (8, 4)


def test_eval_reads_rows_as_the_run_did_and_other_examples_need_a_new_run(megalith, text):
    make_base(megalith)
    keyed = write(megalith, "keyed.csv", table([{"q": q, "a": a} for q, a in PAIRS]))
    data = ["--train-data-path", keyed, "--valid-data-path", keyed, *KEYS]
    done = megalith.json("train", "--load", "base", "--finetune", *data, "--save", "out")
    for name in (keyed, "pairs.jsonl"):
        loss = megalith.json("eval", "--load", "out", "--data-path", name)["loss"]
        assert loss == pytest.approx(done["validation_loss"], abs=1e-5)
    again = ["train", "--load", "out", "--data-path", keyed, "--epochs", 9, "--save", "more"]
    assert "add --finetune" in megalith.error(*again)
