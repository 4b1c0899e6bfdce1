"""Data and config files that are too large or too deep are refused, in bounded memory."""

import gzip
import json
import pickle
import resource
import struct

import pytest
from support.runs import tiny

MIB = 1 << 20


def repeated(head, unit, mebibytes):
    """A small gzip file with much inside."""
    return gzip.compress(head) + gzip.compress(unit * (MIB // len(unit)), 1) * mebibytes


def refusal(megalith, name, content, *words):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 * MIB, 1500 * MIB))

    (megalith.folder / name).write_bytes(content.encode() if type(content) is str else content)
    message = megalith.error(*words, preexec_fn=limit_memory)
    assert name in message
    return message


DOCUMENTS = {
    "endless": (lambda: repeated(b'{"text": "', b"a", 2000), "runs past 256.0 MiB"),
    "strings": (lambda: '{"text": [' + '"",' * MIB + '""]}', "over 1,048,576 keys or strings"),
    "keys": (lambda: "{" + '"":0,' * MIB + '"text": ""}', "over 1,048,576 keys or strings"),
    "deep": (lambda: '{"text": ' + "[" * MIB + "]" * MIB + "}", "is not a string"),
}


@pytest.mark.parametrize("case", DOCUMENTS)
def test_documents(megalith, case):
    make, reason = DOCUMENTS[case]
    words = ["--input", "a.jsonl", "--output-prefix", "p", "--tokenizer-type", "bytes"]
    assert reason in refusal(megalith, "a.jsonl", make(), "preprocess", *words)


def test_a_key_names_no_folder(megalith):
    (megalith.folder / "out/p_").mkdir(parents=True)
    words = ["--input", "/dev/stdin", "--output-prefix", "out/p", "--tokenizer-type", "bytes"]
    megalith("preprocess", *words, "--json-keys", "/../../a", input='{"/../../a": "text"}')
    assert [path.parent.name for path in megalith.folder.rglob("*.bin")] == ["out"]


EXAMPLES = {
    "deep.jsonl": (lambda: '{"prompt": ' + "[" * MIB + "]" * MIB + "}", "deeper than 128"),
    "values.jsonl": (lambda: '{"input_ids": [' + "[]," * 5 * MIB + "0]}", "10,000,000 values"),
    "cell.csv": (lambda: "messages\n" + "[" * MIB, "deeper than 128"),
    "endless.csv": (
        lambda: repeated(b'prompt,completion\nx,"', b"a", 2000),
        "line 2: the row runs",
    ),
    "wide.csv": (lambda: "prompt,completion" + "," * MIB, "65,536 columns"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(megalith, name):
    make, reason = EXAMPLES[name]
    words = [*tiny(data_path=name, tokenizer_type="bytes"), "--data-kind", "examples"]
    assert reason in refusal(megalith, name, make(), *words)


def aliases(first, levels):
    lines = [f"k{i}: &a{i} [" + f"*a{i - 1}, " * 10 + "]" for i in range(1, levels)]
    return "\n".join([f"k0: &a0 {first}", *lines])


TOO_MUCH = "which no config has"
CONFIGS = {
    "endless": (lambda: repeated(b"seed: ", b"1", 2000), "more than 4.0 MiB"),
    "deep": (lambda: '{"a": ' + "[" * 3 * MIB, TOO_MUCH),
    "deep by aliases": (
        lambda: (
            "{" + "".join(f"k{i}: &a{i} [{f'*a{i - 1}' if i else ''}], " for i in range(99)) + "}"
        ),
        TOO_MUCH,
    ),
    "many aliases": (lambda: aliases("x", 12), TOO_MUCH),
    "long aliases": (lambda: aliases("x" * 100_000, 5), TOO_MUCH),
    "many keys": (lambda: "".join(f"k{i}: 1\n" for i in range(3000)), "past 2,000 keys"),
    "long key": (lambda: '{"' + "k" * 300 + '": 1}', "256 bytes in one"),
    "nul": (lambda: '{"num_layers": "1\\0"}', "num_layers holds a NUL"),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_configs(megalith, case):
    make, reason = CONFIGS[case]
    assert reason in refusal(megalith, "a.yml", make(), "train", "a.yml", "--print-config")


def within(mebibytes):
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (mebibytes * MIB, mebibytes * MIB))


def test_a_zstd_window_that_does_not_fit_is_no_damage(megalith):
    """A sound frame with a window of 2 GiB, and one raw block."""
    frame = b"\x28\xb5\x2f\xfd\0" + bytes([21 << 3]) + b"\x11\0\0hi"
    words = ["--input", "w.zst", "--output-prefix", "p", "--tokenizer-type", "bytes"]
    message = refusal(megalith, "w.zst", frame, "preprocess", *words)
    assert "window that does not fit in memory" in message and "damaged" not in message
    megalith("preprocess", *words)


def test_a_tensor_of_too_many_axes(megalith):
    header = json.dumps({"t": {"dtype": "F32", "shape": [1] * 65, "data_offsets": [0, 4]}}).encode()
    content = struct.pack("<Q", len(header)) + header + bytes(4)
    message = refusal(megalith, "t.safetensors", content, "inspect", "t.safetensors")
    assert "65 numbers in a tensor's shape, and the limit is 64 axes" in message


def test_a_pickle_past_its_limit_is_not_built(megalith):
    (megalith.folder / "x.pkl").write_bytes(b"N" * (9 * MIB) + b".")
    assert "holds more than any" in megalith.error("inspect", "x.pkl", preexec_fn=within(100))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_counting_ahead_passes_over_every_kind_of_value(megalith, protocol):
    plain = [
        1,
        300,
        2**20,
        -(2**70),
        2.5,
        "é\n",
        b"\xff",
        (1,),
        {1: {2}},
        None,
        True,
        "N" * 9 * MIB,
    ]
    sound = b"N" * 70_000 + pickle.dumps([plain, plain], protocol)
    (megalith.folder / "x.pkl").write_bytes(sound)
    megalith("inspect", "x.pkl")
    (megalith.folder / "x.pkl").write_bytes(sound + b"N" * (9 * MIB) + b".")
    assert "holds more than any" in megalith.error("inspect", "x.pkl", preexec_fn=within(100))


def test_an_index_of_empty_sequences(megalith):
    count = 100_000_000
    with (megalith.folder / "e.idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, 1))
        index.truncate(index.tell() + 12 * count + 8)
    words = tiny(data_path="e", tokenizer_type="bytes")
    (megalith.folder / "e.bin").write_bytes(bytes(2))
    assert "e.idx has 10,000,001 empty sequences" in megalith.error(*words, preexec_fn=within(300))


@pytest.mark.usefixtures("checkpoint")
def test_a_turn_that_never_ends(megalith):
    words = ["generate", "--load", "run", "--chat", "--chat-template", "llama2"]
    with open("/dev/zero") as endless:
        assert "a turn has more than 16.0 MiB" in megalith.error(*words, stdin=endless)
