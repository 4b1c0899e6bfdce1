"""Bad input gets one message, with the file or setting, its value and the way out."""

import json
import os
import re
import resource
import shutil
import struct
import subprocess

import pytest
from support.jobs import errors
from support.nodes import can_mount
from support.runs import contents, edit_json, latest, resume, saved, tiny

WEIGHTS = "model-00001-of-00001.safetensors"
OPTIMIZER = "optimizer-00001-of-00001.safetensors"
GENERATE = ["generate", "--load", "run", "--prompt", "a"]
EVAL = ["eval", "--load", "run", "--data-path", "text.txt"]


def assert_names(message, *parts):
    assert [part for part in parts if part not in message] == [], message


def on_tmpfs(megalith, options, words, status):
    """Runs with a copy of `run` on a file system of its own, and copies back what is left."""
    script = """
        mv run kept && mkdir run && mount -t tmpfs none run && cp -a kept/. run && rm -r kept &&
        mount -o "remount,$0" run || exit 99
        "$@"; status=$?
        cp -a run kept && umount run && mv -T kept run && exit $status
    """
    command = ["unshare", "-Urm", "sh", "-c", script, options, *megalith.command(*words)]
    done = subprocess.run(command, cwd=megalith.folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stderr
    assert len(errors(done.stderr)) == (status != 0)
    return "".join(errors(done.stderr))


def pages_of(folder):
    return sum(-(-path.stat().st_size // resource.getpagesize()) for path in folder.iterdir())


def pages_beside(checkpoint):
    """For the curves, and for the copy that replaces them."""
    return 2 * -(-checkpoint.with_name("curves.svg").stat().st_size // resource.getpagesize())


FLAGS = [
    ({"hiden_size": 8}, ["--hiden-size", "did you mean --hidden-size"]),
    ({"lr": "fast"}, ["--lr", "'fast'", "such as"]),
    ({"lr": "nan"}, ["--lr", "'nan'"]),
    ({"lr": -1}, ["--lr -1", "the least is 0"]),
    ({"train_iters": 2.5}, ["--train-iters", "'2.5'", "whole number"]),
    ({"lr_decay_style": "cos"}, ["--lr-decay-style", "'cos'", "cosine"]),
    ({"save": ""}, ["--save", "empty", "unset"]),
    ({"save": True, "fp16": True}, ["--save", "--fp16", "unset"]),
    ({"save": ["my", "run"]}, ["'run'", "quote"]),
    ({"save": "text.txt"}, ["text.txt", "choose"]),
    ({"fp16": True, "bf16": True}, ["--bf16", "--fp16", "keep one"]),
    ({"num_attention_heads": 3}, ["--num-attention-heads 3", "--hidden-size 16", "divisor"]),
    ({"num_attention_heads": 4, "num_query_groups": 3}, ["3 key and value", "divisor of 4"]),
    ({"global_batch_size": 5}, ["--micro-batch-size 2", "--global-batch-size 5", "divisor"]),
    ({"rampup_batch_size": [2, 2, 8]}, ["--rampup-batch-size", "--train-samples"]),
    ({"max_position_embeddings": 16}, ["--seq-length 32", "16", "lower"]),
    ({"vocab_size": 100}, ["--vocab-size 100", "257", "leave"]),
    (
        {
            "ffn_hidden_size": 2**18,
            "hidden_size": 1024,
            "num_attention_heads": 8,
            "num_layers": 4000,
        },
        ["[host-oom]", "TiB", "smaller model"],
    ),
    ({"data_path": None}, ["--data-path"]),
    ({"data_path": "absent.txt"}, ["absent.txt does not exist"]),
    ({"data_path": "absent"}, ["absent does not exist", "prefix"]),
    ({"load": "absent"}, ["absent", "check the path"]),
    ({"load": "run", "save": "run", "finetune": True}, ["run", "check the path"]),
    ({"metrics_file": "text.txt"}, ["--metrics-file text.txt", "new file"]),
    ({"metrics_file": "."}, ["cannot write .", "choose"]),
]


@pytest.mark.parametrize(("flags", "parts"), FLAGS, ids=[str(flags) for flags, _ in FLAGS])
def test_flags(megalith, text, flags, parts):
    before = text.read_bytes()
    assert_names(megalith.error(*tiny(**flags)), *parts)
    assert contents(text.parent) == {text.name: before}


def test_requests_that_do_not_fit_the_checkpoint(megalith, checkpoint):
    before = contents(checkpoint)
    for words, parts in [
        ([*resume(), "--num-layers", 3], ["--num-layers 3", "2 layers", "leave"]),
        (tiny(save="run"), ["--save run", "--load run"]),
        (tiny(save=checkpoint), ["iter_0000004", "new folder"]),
        ([*EVAL, "--seq-length", 64], ["--seq-length 64", "32", "lower"]),
        ([*GENERATE[:-1], "a" * 40], ["40 tokens", "32", "shorten"]),
        ([*GENERATE[:3], "--prompt-tokens", "1,257"], ["id 257", "vocabulary of 257"]),
        ([*GENERATE[:3], "--prompt-tokens", "1,x"], ["--prompt-tokens", "'x'"]),
        (GENERATE[:3], ["--prompt TEXT"]),
    ]:
        assert_names(megalith.error(*words), *parts)
    assert contents(checkpoint) == before


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "iter_0000008/x"])
def test_foreign_weights_are_neither_a_first_start_nor_replaced(megalith, text, tmp_path, name):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text("theirs")
    assert_names(megalith.error(*tiny(load="run", save="run")), "run", "no config.json")
    if path.name == "x":
        assert_names(megalith.error(*tiny(save="run")), "run/iter_0000008", "move it")
    assert path.read_text() == "theirs"


def flip_a_bit(data):
    return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]


DAMAGE = {
    "flipped": flip_a_bit,
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "html": lambda data: b"<!DOCTYPE html><title>404</title>",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [WEIGHTS, OPTIMIZER])
def test_damaged_tensors(megalith, checkpoint, name, damage):
    megalith(*resume(), "--exit-interval", 6)
    path = latest(checkpoint.parent) / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    elsewhere = ["train", "--load", "run", "--save", "other"]
    for words in [elsewhere, EVAL, GENERATE] if name == WEIGHTS else [elsewhere]:
        message = megalith.error(*words)
        assert_names(message, "[checkpoint-corrupt]", f"iter_0000006/{name}", "earlier iter_")
    assert megalith.json("train", "--load", checkpoint, "--save", "run")["iteration"] == 8


@pytest.mark.parametrize("damage", ["truncated", "empty", "html"])
@pytest.mark.parametrize(
    "name",
    ["config.json", "megalith.json", "tokenizer.json", "model.safetensors.index.json", WEIGHTS],
)
def test_damaged_files_of_a_model(megalith, checkpoint, name, damage):
    if name == WEIGHTS:
        (checkpoint / "megalith.json").unlink()  # As from the hub, with no checksums.
    path = checkpoint / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_names(megalith.error("generate", "--load", checkpoint, "--prompt", "a"), name, "again")


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        (lambda file: file.update(format_version=99), ["format version 99", "upgrade"]),
        (lambda file: file.update(consumed_samples=-2), ["-2", "consumed_samples"]),
        (lambda file: file["settings"].update({"--new": ["1"]}), ["--new 1", "--finetune"]),
    ],
)
def test_a_manifest_that_cannot_be_honoured(megalith, checkpoint, change, parts):
    edit_json(checkpoint / "megalith.json", change)
    assert_names(megalith.error(*resume()), *parts)


def test_a_pointer_to_no_checkpoint(megalith, checkpoint):
    (checkpoint.parent / "latest_checkpointed_iteration.txt").write_text("5\n")
    assert_names(megalith.error(*resume()), "latest_checkpointed_iteration.txt", "'5'", "correct")


@pytest.fixture
def tokens(megalith, text):
    megalith("preprocess", "--input", text, "--output-prefix", "p", "--tokenizer-type", "bytes")
    return text.with_name("p_text_document.bin")


@pytest.mark.parametrize("damage", ["truncated", "empty", "html"])
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_damaged_token_files(megalith, tokens, suffix, damage):
    path = tokens.with_suffix(suffix)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_names(megalith.error(*tiny(data_path="p", vocab_size=257)), path.name, "; ")


def test_a_vocabulary_too_small_for_the_data_is_refused_at_once(megalith, tokens):
    message = megalith.error(*tiny(data_path="p", vocab_size=64))
    assert_names(message, tokens.name, "64", "tokenizer")


def test_a_stray_id_stops_the_run_with_its_work_saved(megalith, tokens, tmp_path):
    data = bytearray(tokens.read_bytes())
    struct.pack_into("<H", data, len(data) // 400 * 10 + 18, 999)  # Between the spot checks.
    tokens.write_bytes(data)
    words = tiny(data_path="p", vocab_size=257, split="1,0,0", train_iters=1000, save="run")
    message = megalith.error(*words, status=1)
    assert_names(message, tokens.name, "999", "257", latest(tmp_path / "run").name)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_loss_that_is_not_finite_spares_the_last_checkpoint(megalith, text, tmp_path, precision):
    flags = {precision: True, "loss_scale": 1, "save_interval": 1, "keep_last": 1}
    megalith(*tiny(save="run", exit_interval=4, **flags))
    before = contents(latest(tmp_path / "run"))
    message = megalith.error(*resume(), "--lr", 1e30, status=1)
    assert_names(message, "[non-finite-loss]", "iteration 6", "--lr (now 1e+30)", "iter_0000004")
    assert saved(tmp_path / "run") == [4] and contents(latest(tmp_path / "run")) == before


def test_a_fixed_loss_scale_that_always_overflows(megalith, text):
    message = megalith.error(*tiny(fp16=True, loss_scale=1e20, train_iters=50), status=1)
    assert_names(message, "[non-finite-loss]", "--loss-scale 1e+20", "lower it")


@pytest.mark.parametrize("limit", ["tmpfs", "rlimit"])
def test_a_disk_that_fills_in_a_save_spares_the_last_checkpoint(megalith, checkpoint, limit):
    words = [*resume(), "--save-interval", 1]
    if limit == "rlimit":
        size = (checkpoint / WEIGHTS).stat().st_size + 1
        last = checkpoint.name
        message = megalith.error(
            *words,
            status=1,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        )
    elif can_mount():
        # Room for one more checkpoint, and not for two.
        pages = 2 * pages_of(checkpoint) + pages_beside(checkpoint) + 4
        last = "iter_0000005"
        words += ["--ignore-finding", "disk-full"]
        message = on_tmpfs(megalith, f"nr_blocks={pages}", words, status=1)
    else:
        pytest.skip("user namespaces are not allowed here")
    assert_names(message, "[disk-full]", ".safetensors", "free some space", last)
    assert latest(checkpoint.parent).name == last
    assert not list(checkpoint.parent.glob(".megalith-saving*"))
    assert megalith.json(*resume())["iteration"] == 8


@pytest.mark.skipif(not can_mount(), reason="user namespaces are not allowed here")
def test_a_disk_without_room_for_one_checkpoint_is_refused(megalith, checkpoint):
    message = on_tmpfs(
        megalith,
        f"nr_blocks={pages_of(checkpoint) + pages_beside(checkpoint) + 2}",
        resume(),
        status=2,
    )
    assert_names(message, "[disk-full]", "disk of run", "KiB", "--save at another disk")


@pytest.mark.skipif(not can_mount(), reason="user namespaces are not allowed here")
def test_checkpoints_that_would_fill_the_disk_are_foreseen_and_the_cure_works(megalith, checkpoint):
    words = [*resume(), "--save-interval", 1]
    megalith(*words, "--exit-interval", 6)
    # The three that are there, and no fourth.
    full = f"nr_blocks={3 * pages_of(checkpoint) + pages_beside(checkpoint) + 6}"
    message = on_tmpfs(megalith, full, words, status=2)
    assert_names(message, "[disk-full]", "up to 5 checkpoints", "add --keep-last 2")
    assert saved(checkpoint.parent) == [4, 5, 6]
    on_tmpfs(megalith, full, [*words, "--keep-last", 2], status=0)
    assert saved(checkpoint.parent) == [7, 8]


@pytest.mark.skipif(not can_mount(), reason="user namespaces are not allowed here")
@pytest.mark.parametrize("flags", [[], ["--keep-best", "--eval-interval", 1]])
def test_the_cure_for_a_full_disk_works_for_a_small_adapter(megalith, checkpoint, flags):
    checkpoint.parent.rename(megalith.folder / "base")
    (megalith.folder / "run").mkdir()
    words = ["train", "--load", "base", "--lora-rank", 1, "--data-path", "text.txt", *flags]
    words += ["--micro-batch-size", 1, "--train-iters", 40, "--save-interval", 2, "--save", "run"]
    message = on_tmpfs(megalith, "size=400k", words, status=2)
    cure = re.search(r"add (--keep-last) (\d+)", message).groups()
    on_tmpfs(megalith, "size=400k", [*words, *cure], status=0)


def test_a_read_only_folder(megalith, checkpoint):
    if can_mount():
        message = on_tmpfs(megalith, "ro", resume(), status=2)
    elif os.geteuid() != 0:
        shutil.copytree(checkpoint, megalith.folder / "locked" / checkpoint.name)
        (megalith.folder / "locked").chmod(0o555)
        message = megalith.error(*resume("locked"))
    else:
        pytest.skip("root can write anywhere, and user namespaces are not allowed here")
    assert_names(message, "[read-only-fs]", "that you can write to")


def test_json_rows_under_a_texts_name_are_refused(megalith, tmp_path):
    (tmp_path / "rows.jsonl.txt").write_text('{"text": "The mill stands by the river."}\n' * 50)
    assert_names(
        megalith.error(*tiny(data_path="rows.jsonl.txt")), "rows.jsonl.txt", "name it .jsonl"
    )


def test_a_glob_cannot_take_held_out_files_for_training(megalith, text):
    for name in ("train", "test"):
        shutil.copy(text, text.with_name(f"{name}-0.txt"))
    assert_names(megalith.error(*tiny(data_path="*-0.txt")), "*-0.txt", "held-out", "narrow")


def test_merges_that_were_cut_short_are_refused(megalith, text, tmp_path):
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = [*letters, *(a + b for a in letters for b in letters)]
    (tmp_path / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na a\na b\n")
    message = megalith.error(*tiny(vocab_file="vocab.json", merge_file="merges.txt"))
    assert_names(message, "merges.txt", "cut short")


def test_a_template_that_never_ends_an_answer_is_refused(megalith, checkpoint, tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    (tmp_path / "open.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    words = ["train", "--load", "run", "--finetune", "--data-path", "chats.jsonl"]
    assert "learn to stop" in megalith.error(*words, "--chat-template", "open.jinja")
