"""What a model's folder may hold besides the model: links, other formats and hidden pickles."""

import gzip
import hashlib
import json
import pickle
import struct

import pytest
from support.runs import files_under
from support.traces import needs_sandbox, trace

GGUF = b"GGUF" + struct.pack("<IQQ", 3, 290, 20) + bytes(100)
TRAIN = ["train", "--load", "model", "--data-path", "text.txt", "--train-iters", 1, "--save", "out"]
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]


@pytest.fixture
def model(megalith, checkpoint):
    megalith("convert", "--load", "run", "--save", "model")
    return megalith.folder / "model"


def test_no_link_brings_in_a_file_from_outside(megalith, model):
    outside = megalith.folder / "model.private"
    for name in SMALL_FILES:
        path = model / name
        own = path.read_bytes() if path.exists() else b"{}"
        outside.write_bytes(own)
        path.unlink(missing_ok=True)
        path.symlink_to("../model.private")
        for words in [TRAIN, ["convert", "--load", "model", "--save", "out"]]:
            assert f"{name} is a link to {outside.resolve()}, outside" in megalith.error(*words)
        assert not files_under(megalith.folder / "out")
        path.unlink()
        path.write_bytes(own)


def test_links_inside_the_folder_and_to_the_hubs_blobs_are_followed(megalith, model):
    (megalith.folder / "blobs").mkdir()
    for path in list(model.iterdir()):
        blob = megalith.folder / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        path.rename(blob)
        path.symlink_to(blob)
    (model / "template").write_text("{{ messages }}")
    (model / "chat_template.jinja").symlink_to("template")
    megalith("convert", "--load", "model", "--save", "out")
    assert (megalith.folder / "out/chat_template.jinja").read_text() == "{{ messages }}"

    megalith("inspect", "model")
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    assert "model.safetensors does not match the hub's hash" in megalith.error("inspect", "model")


OTHERS = {
    "m.gguf": (GGUF, "a GGUF file"),
    "m.safetensors": (GGUF, "a GGUF file"),
    "m.bin": (b"tjgg" + bytes(100), "a GGML file"),
    "m.h5": (b"\x89HDF\r\n\x1a\n" + bytes(100), "an HDF5 file"),
    "m.onnx": (b"\x08\x08\x12\x07pytorch", "an ONNX model"),
    "m.pt": (gzip.compress(pickle.dumps({})), "compressed with gzip"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_format_is_named(megalith, model, name):
    content, kind = OTHERS[name]
    (model / "model.safetensors").unlink()
    (model / name).write_bytes(content)
    for path in [f"model/{name}", *(["model"] if name != "m.pt" else [])]:
        message = megalith.error("generate", "--load", path, "--prompt", "A")
        assert f"{name} is {kind}, which Megalith does not load" in message
        assert "corrupt" not in message
        # `inspect` reads GGUF, and this is only its first bytes.
        assert ("its header" if "GGUF" in kind else kind) in megalith.error("inspect", path)
    report = megalith.json("inspect", f"model/{name}", status=2)
    if "GGUF" in kind:
        assert report["unread"] == [] and "its header" in report["damaged"][0]["reason"]
    else:
        assert report["damaged"] == [] and kind in report["unread"][0]["reason"]


def test_a_pickle_cannot_hide_behind_another_formats_mark(megalith):
    (megalith.folder / "m.gguf").write_bytes(b"GGUF\3\0\0\0\0" + b"cos\nsystem\n.")
    for path in ["m.gguf", "."]:
        assert megalith.json("inspect", path, status=3)["globals"][0]["name"] == "os.system"


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_is_found_under_any_name(megalith, model, protocol):
    for name in ["README.md", "notes", "extra.json", "__0_0.distcp"]:
        (model / name).write_bytes(pickle.dumps([1, exec], protocol))
        (found,) = megalith.json("inspect", "model", status=3)["globals"]
        assert found["name"].endswith(".exec") and found["file"] == f"model/{name}"
        (model / name).unlink()


def test_text_is_no_pickle_until_it_calls_something(megalith, model):
    (model / "requirements.txt").write_text("click\nnumpy\ntorch\n")
    (model / ".gitignore").write_text("cache\nlogs\n.env\n")
    (model / "run.py").write_text("import os\nimport sys\n")
    assert megalith.json("inspect", "model")["globals"] == []
    (model / "notes").write_text("cmine\nstart\n(tR and then text")
    assert megalith.json("inspect", "model", status=3)["globals"][0]["name"] == "mine.start"
    (model / "notes").write_text("(" * 5000 + "cos\nsystem\n")
    assert "notes holds more than" in megalith.error("inspect", "model")


@needs_sandbox
def test_trace_names_formats_and_finds_pickles(megalith, model):
    (megalith.folder / "m.gguf").write_bytes(GGUF)
    for words in [["--model"], ["--loader", "safetensors", "--safetensors"]]:
        found = trace(megalith, *words, "m.gguf", status=1)
        assert "is a GGUF file" in found.run["errors"]["load"]
        assert "download it again" not in found.summary
    (model / "LICENSE").write_bytes(pickle.dumps(exec, 0))
    assert trace(megalith, "--model", "model", status=3).grave() == {"pickle_runs_code"}


@needs_sandbox
def test_a_clean_model_gives_a_quiet_report(megalith, model):
    """Its tokenizer has a pattern, for which PCRE2 would make machine code."""
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"Regex": "x+"}, "content": "x"}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    snapshot = megalith.folder / "models--acme--tiny/snapshots" / ("c0" * 20)
    snapshot.parent.mkdir(parents=True)
    found = trace(megalith, "--model", model.rename(snapshot))
    assert found.findings == [] and "Security Events" not in found.summary
    assert "read <acme/tiny>/config.json" in found.summary
    assert found.summary.count(snapshot.name) == 2  # In the arguments and the volumes.
