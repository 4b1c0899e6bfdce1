"""The released commands, flags and output fields stay. MEGALITH_PIN=1 adds the new ones."""

import json
import os
import re

import pytest
from support.runs import ROOT, json_lines, rows, tiny
from support.traces import needs_sandbox

PINS = ROOT / "tests/goldens/interface.json"
# Objects whose keys come from the input.
OPEN = {"arguments", "config", "errors", "warnings", "volumes", "network", "imports"}
OPEN |= {"row"}


def assert_pinned(found):
    pins = json.loads(PINS.read_text())
    for subject, entries in found.items():
        assert entries, subject
        assert not set(pins.get(subject, [])) - entries, f"{subject} lost what was released"
        if os.environ.get("MEGALITH_PIN"):
            pins[subject] = sorted(entries)
            PINS.write_text(json.dumps(pins, indent=0, sort_keys=True) + "\n")
        assert not entries - set(pins.get(subject, [])), f"{subject} has more; set MEGALITH_PIN=1"


def flags_in(usage):
    """Each name with whether it takes a value, and with each word that it offers."""
    found = set()
    for names, value in re.findall(r"^  (-\S+)(?: (\S+))?", usage, re.MULTILINE):
        values = value.split("|") if "|" in value else ["VALUE"] if value else []
        found |= {" ".join([name, *v]) for name in names.split(",") for v in [*zip(values)] or [()]}
    return found


def fields_in(value, path=""):
    if isinstance(value, list):
        return {field for item in value for field in fields_in(item, path + "[]")}
    if isinstance(value, dict) and path.rpartition(".")[2] not in OPEN:
        return {field for key in value for field in fields_in(value[key], f"{path}.{key}")}
    kinds = {bool: "boolean", int: "number", float: "number", str: "text", dict: "object"}
    return set() if value is None else {f"{path}: {kinds[type(value)]}"}


def test_commands_and_flags(megalith):
    commands = re.findall(r"^  ([a-z]+)  ", megalith("--help").stdout, re.MULTILINE)
    found = {f"flags of {name}": flags_in(megalith(name, "--help").stdout) for name in commands}
    found["flags of plan"] -= found["flags of train"]
    found["flags of doctor"] -= found["flags of train"]
    assert_pinned({"commands": set(commands), **found})


def test_settings_of_other_trainers_and_causes():
    """Other tests hold these two pages to the program's tables."""
    found = {}
    for section in (ROOT / "docs/reference.md").read_text().split("\n## ")[2:]:
        taken = re.findall(r"^\| (.*?) \| (?:Honoured|No effect) \|", section, re.MULTILINE)
        found[section.partition("\n")[0]] = set(re.findall("`(.*?)`", "".join(taken)))
    causes = re.findall(r"^## (\S+)$", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert_pinned({**found, "causes": set(causes)})


@pytest.mark.usefixtures("text")
def test_output_fields(megalith):
    folder = megalith.folder
    (folder / "job.log").write_text("Connection closed by peer\nCUDA out of memory.\n")
    (folder / "one.pkl").write_bytes(b"ccollections\nOrderedDict\n)R.")
    more = {"keep_best": True, "target_validation_loss": 0.1, "split": "8,1,1"}
    data = ["--input", "text.txt", "--output-prefix", "data", "--tokenizer-type", "bytes"]
    outputs = {
        "preprocess": megalith.json("preprocess", *data),
        "train": megalith.json(*tiny(save="run", metrics_file="m", profile="p", **more)),
        "metrics": rows(folder / "m"),
        "profile": json.loads((folder / "p").read_text())["operations"],
        "print-config": list(megalith.json(*tiny(print_config=True)).values()),
        "plan": megalith.json("plan", "--load", "run", "--device-memory", "8GiB"),
        "eval": megalith.json("eval", "--load", "run", "--data-path", "text.txt"),
        "generate": megalith.json("generate", "--load", "run", "--prompt", "A"),
        "convert": megalith.json("convert", "--load", "run", "--save", "model"),
        "inspect": [megalith.json("inspect", x) for x in ("run", "one.pkl", "data_text_document")],
        "doctor": megalith.json("doctor", "--log", "job.log", status=3),
        "doctor's checks": megalith.json("doctor", "--sysroot", folder),
        "doctor's open log": megalith.json("doctor", "--log", input="step 1 loss: 3.0"),
        "bench": megalith.json("bench", "collectives", "--nproc-per-node", 2, "-b", 64, "-e", 64),
    }
    assert_pinned({f"fields of {name}": fields_in(value) for name, value in outputs.items()})


@pytest.mark.usefixtures("checkpoint")
def test_fields_of_a_merge_and_of_files_that_are_not_read(megalith):
    lora = ["--data-path", "text.txt", "--train-iters", 1, "--lora-rank", 2, "--save", "out"]
    megalith("train", "--load", "run", *lora)
    merge = megalith.json("convert", "--load", "out", "--merge-lora", "--save", "model")
    (megalith.folder / "model/other.bin").write_bytes(b"tjgg\3" + bytes(20))
    unread = {"unread": megalith.json("inspect", "model", status=2)["unread"]}
    assert_pinned({"fields of a merge": fields_in(merge), "fields of unread": fields_in(unread)})


@pytest.mark.usefixtures("checkpoint")
def test_fields_of_scores_and_of_gguf(megalith):
    row = {"prompt": "?", "answer": "a", "choices": ["a", "b"], "chosen": "a", "rejected": "b"}
    found = {}
    for task, names in {
        "loss": ["answer"],
        "multiple-choice": ["answer", "choices"],
        "preference": ["chosen", "rejected"],
        "generation": ["answer"],
    }.items():
        (megalith.folder / "q.jsonl").write_text(
            json_lines([{name: row[name] for name in ["prompt", *names]}] * 2)
        )
        words = [
            "--load",
            "run",
            "--compare",
            "run",
            "--data-path",
            "q.jsonl",
            "--scores-file",
            "s",
        ]
        words += ["--reward", "exact-match"] * (task == "generation")
        found[f"fields of eval's {task}"] = fields_in(
            [megalith.json("eval", *words), *rows(megalith.folder / "s")]
        )
    exported = megalith.json("convert", "--load", "run", "--save", "m.gguf")
    report = megalith.json("inspect", "m.gguf")
    report["metadata"] = {"general.architecture": report["metadata"]["general.architecture"]}
    assert_pinned({**found, "fields of GGUF": fields_in([exported, report])})


@needs_sandbox
def test_fields_of_a_trace(megalith):
    megalith("trace", "--", "sh", "-c", "cat ~/.ssh/id_rsa; echo done", status=3)
    found = fields_in(json.loads((megalith.folder / "trace.json").read_text()))
    assert_pinned({"fields of trace": found})
