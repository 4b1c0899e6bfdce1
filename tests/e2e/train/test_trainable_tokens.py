"""Rows of the embedding and the head that are trained beside adapters."""

import json
import random
import shutil
import struct
from array import array

import pytest
from support.runs import LLAMA, contents, edit_json, json_lines, latest, resume, tiny

WIDTH, EOD, START, END = 64, 256, 257, 258
SPARES = range(259, 265)
MARKS = ["<|im_start|>", "<|im_end|>", *(f"<spare{id}>" for id in SPARES)]
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
CHATS = [{"prompt": "Name a bird.", "completion": "A heron."}]
TUNE = ["--train-data-path", "a.jsonl", "--chat-template=chatml", "--train-iters", 4, "--lr", 0.01]
LORA = ["train", "--load", "base", *TUNE, "--lora-rank", 2]
FLAG = "--lora-trainable-tokens"


def places(data):
    """Where each tensor lies in a safetensors file."""
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    header.pop("__metadata__", None)
    return {k: slice(*(8 + size + at for at in v["data_offsets"])) for k, v in header.items()}


def matrix(path, name):
    data = path.read_bytes()
    values = array("f", data[places(data)[name]]).tolist()
    return [values[at : at + WIDTH] for at in range(0, len(values), WIDTH)]


def base_rows(megalith, module, folder="base"):
    return matrix(megalith.folder / folder / "model.safetensors", f"{module}.weight")


def saved_rows(adapter, module):
    name = f"base_model.model.{module}.token_adapter.trainable_tokens_delta"
    return matrix(adapter / "adapter_model.safetensors", name)


def set_rows(megalith, module, ids, centre, noise):
    """Beside ordinary rows, which are drawn with a deviation of 0.1."""
    path, lot = megalith.folder / "base/model.safetensors", random.Random(1)
    data = bytearray(path.read_bytes())
    for id in ids:
        at = places(data)[f"{module}.weight"].start + 4 * WIDTH * id
        struct.pack_into(f"{WIDTH}f", data, at, *(lot.gauss(centre, noise) for _ in range(WIDTH)))
    path.write_bytes(data)


@pytest.fixture
def make_base(megalith, text):
    def make(tied=False):
        (megalith.folder / "a.jsonl").write_text(json_lines(CHATS))
        words = tiny(
            hidden_size=WIDTH,
            seq_length=128,
            train_iters=1,
            init_method_std=0.1,
            untie_embeddings_and_output_weights=None if tied else True,
            add_special_tokens=MARKS,
            save="run",
        )
        megalith(*words, *LLAMA.split())
        megalith("convert", "--load", "run", "--save", "base")

    return make


@pytest.fixture
def twins(megalith, make_base):
    """An untied base that trained none of its marks."""
    make_base()
    set_rows(megalith, EMBEDDING, [START, END, *SPARES], 0, 0)
    set_rows(megalith, HEAD, [START, END, *SPARES], 0.05, 1e-4)


def indices(megalith, *words, out="out"):
    adapter = megalith.folder / megalith.json(*words, "--save", out)["checkpoint"]
    return json.loads((adapter / "adapter_config.json").read_text()).get("trainable_token_indices")


def both(*ids):
    return {"embed_tokens": list(ids), "lm_head": list(ids)}


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([], None),
        ([(EMBEDDING, [START], 0, 0)], both(START)),
        ([(HEAD, [END, SPARES[0]], 0.05, 1e-4)], both(END)),
        # Initial noise, about a common drift.
        ([(HEAD, [END, *SPARES], 0.05, 0.015)], both(END)),
        # As far as that from the twins, which are closer to each other: tuning has moved these.
        ([(HEAD, SPARES, 0.05, 1e-4), (HEAD, [START, END], 0.05, 0.015)], None),
        # No chat model writes the start of a turn.
        ([(HEAD, [START, *SPARES], 0.05, 1e-4)], None),
        # An ordinary token is left alone.
        ([(EMBEDDING, [ord("h")], 0, 0)], None),
    ],
)
def test_untrained_marks_are_found(megalith, make_base, edits, expected):
    make_base()
    for edit in edits:
        set_rows(megalith, *edit)
    assert indices(megalith, *LORA) == expected


def test_an_added_token_need_not_be_special(megalith, twins):
    def demote(tokenizer):
        (token,) = [each for each in tokenizer["added_tokens"] if each["id"] == SPARES[0]]
        token["special"] = False

    edit_json(megalith.folder / "base/tokenizer.json", demote)
    edit_json(megalith.folder / "base/tokenizer_config.json", lambda c: c.clear())
    (megalith.folder / "a.jsonl").write_text(json_lines([{"prompt": "a", "completion": MARKS[2]}]))
    assert indices(megalith, *LORA, "--save-iters", 0) == both(START, END, SPARES[0])
    head = base_rows(megalith, HEAD)
    spelling = [head[ord(letter)] for letter in MARKS[2][1:]]
    mean = [sum(column) / len(spelling) for column in zip(*spelling, strict=True)]
    assert saved_rows(megalith.folder / "out/iter_0000000", HEAD)[2] == pytest.approx(mean)


def test_the_end_of_a_turn_starts_as_the_end_of_a_document(megalith, twins):
    log = megalith(*LORA, "--save", "out", "--save-iters", 0).stderr
    assert 'the base never trained "<|im_start|>" (257), "<|im_end|>" (258)' in log
    start, head = megalith.folder / "out/iter_0000000", base_rows(megalith, HEAD)
    assert saved_rows(start, HEAD) == [head[START], head[EOD]]
    assert saved_rows(start, EMBEDDING) == [[0] * WIDTH] * 2


@pytest.mark.parametrize("tied", [False, True])
def test_it_learns_to_stop_and_so_does_the_merged_model(megalith, make_base, tied):
    make_base(tied)
    set_rows(megalith, EMBEDDING if tied else HEAD, [START, END, *SPARES], 0.05, 0)
    before = base_rows(megalith, EMBEDDING)
    megalith(*LORA, "--lora-rank", 8, "--train-iters", 150, "--save", "out")
    megalith("convert", "--load", "out", "--merge-lora", "--save", "merged")
    for model in ("out", "merged"):
        ask = ["--chat", "--prompt", CHATS[0]["prompt"], "--temperature", 0]
        assert megalith.json("generate", "--load", model, *ask)["tokens"] == [*b"A heron.", END]
        folder = latest(megalith.folder / model) if model == "out" else megalith.folder / model
        assert END in json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    after = base_rows(megalith, EMBEDDING, "merged")
    changed = [id for id, row in enumerate(after) if row != before[id]]
    assert changed == ([START, END] if tied else [END])
    assert "and the rows of" in megalith("inspect", "out").stdout


def test_decay_spares_the_rows(megalith, make_base):
    make_base()
    megalith(*LORA, FLAG, "<spare259>", "--weight-decay", 10, "--save", "out")
    # The examples never look this token up, so nothing else could move it.
    rows = saved_rows(latest(megalith.folder / "out"), EMBEDDING)
    assert rows == [base_rows(megalith, EMBEDDING)[259]]


@pytest.mark.parametrize("precision", ["--fp32", "--bf16", "--fp16"])
@pytest.mark.parametrize("more", [[], ["--add-special-tokens", "<new>"]])
def test_a_run_resumes_to_the_same_bits_and_is_planned(megalith, twins, precision, more):
    words = [*LORA[1:], precision, "--initial-loss-scale", 256, *more]
    result = megalith.json("train", *words, "--save", "whole")
    plan = megalith.json("plan", *words, "--device", "cpu", "--save", "whole")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]
    megalith("train", *words, "--save", "out", "--exit-interval", 2)
    megalith(*resume("out"))
    assert contents(latest(megalith.folder / "out")) == contents(latest(megalith.folder / "whole"))


def test_a_plan_goes_without_weights(megalith, twins):
    (megalith.folder / "base/model.safetensors").unlink()
    assert "may train a few more rows" in megalith("plan", *LORA[1:]).stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([FLAG, "none"], None),
        ([FLAG, "<spare260>", 65], both(65, 260)),
        ([FLAG, "auto", 65], both(65, START, END)),
        (["--add-special-tokens", "<new>"], both(START, END, 265)),
    ],
)
def test_flags_choose_the_tokens(megalith, twins, words, expected):
    assert indices(megalith, *LORA, *words) == expected


def test_all_trains_both_matrices_in_full_and_resumes(megalith, twins):
    words = [*LORA, FLAG, "all", "--add-special-tokens", "<new>"]
    assert indices(megalith, *words, out="whole") is None
    whole = latest(megalith.folder / "whole")
    name = f"base_model.model.{HEAD}.weight"
    assert len(matrix(whole / "adapter_model.safetensors", name)) == 266
    megalith(*words, "--save", "out", "--exit-interval", 2)
    megalith(*resume("out"))
    assert contents(latest(megalith.folder / "out")) == contents(whole)


def test_a_loaded_adapter_gains_rows_only_on_request(megalith, twins):
    megalith(*LORA, FLAG, 260, "--save", "first", "--exit-interval", 2)
    again = ["train", "--load", "first", "--finetune", *TUNE]
    assert indices(megalith, *again, out="same") == both(260)
    assert indices(megalith, *again, FLAG, "auto", "--save-iters", 0) == both(260, START, END)
    kept = saved_rows(latest(megalith.folder / "first"), HEAD)
    assert saved_rows(megalith.folder / "out/iter_0000000", HEAD)[:1] == kept
    for other in (65, "none", "all"):
        assert "differs from the loaded adapter's" in megalith.error(*resume("first"), FLAG, other)
    assert indices(megalith, "train", "--load", "first", FLAG, 260, out="first") == both(260)


def test_bad_requests_are_refused(megalith, twins):
    for words, advice in [
        ([FLAG, "<nowhere>"], "add it with --add-special-tokens"),
        ([FLAG, 265], "264"),
        ([FLAG, "none", 3], "stands alone"),
        ([FLAG, "none", "--add-special-tokens", "<new>"], "leave out one flag"),
    ]:
        assert advice in megalith.error(*LORA, *words)
    assert "add --lora-rank" in megalith.error("train", "--load", "base", *TUNE, FLAG, 3)


def test_bad_indices_in_an_adapter_are_refused(megalith, twins):
    megalith(*LORA, "--save", "out")
    adapter = shutil.copytree(latest(megalith.folder / "out"), megalith.folder / "adapter")
    (adapter / "megalith.json").unlink()
    for value, advice in [
        ([1, 1], "each once"),
        ({"lm_head": [-1]}, "list of token ids"),
        ("all", "list of token ids"),
        (both(1, 300), "goes past the 265 tokens"),
        ({"q_proj": [1]}, "neither the embedding nor the head"),
        (both(1, 2, 3), "trainable_tokens_delta is"),
        (None, "trainable_tokens_delta"),
    ]:
        edit_json(
            adapter / "adapter_config.json", lambda c, v=value: c.update(trainable_token_indices=v)
        )
        assert advice in megalith.error("eval", "--load", adapter, "--data-path", "a.jsonl")
