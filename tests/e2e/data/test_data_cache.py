"""What a start derives from large documents is made once for the job, and found again."""

import os
import time

import pytest
from support.jobs import job
from support.runs import TEXT, losses, resume

LONG = {"train_iters": 10**5, "exit_interval": 2, "seq_length": 8, "split": "1", "lr": 0.01}


def test_the_order_and_the_tokens_are_made_once_and_mapped(megalith):
    for name in ("a.txt", "b.txt"):
        (megalith.folder / name).write_text((name + TEXT) * 250)
    words = job(**LONG, data_path=[1, "a.txt", 2, "b.txt"], metrics_file="alone")
    planned = megalith.json("train", *words[1:], "--dry-run")
    assert planned["iterations"] == 10**5
    scratch = megalith.folder / "tmp"
    scratch.mkdir()
    megalith(*words, "--exit-interval", 4, env={"TMPDIR": str(scratch)})
    megalith(
        *words,
        "--exit-interval",
        4,
        "--nproc-per-node",
        2,
        "--metrics-file",
        "unsaved",
        env={"TMPDIR": str(scratch)},
    )
    assert not list(scratch.iterdir())

    megalith(*words, "--save", "run", "--nproc-per-node", 3, "--metrics-file", "kept")
    cache = megalith.folder / "run/data-cache"
    made = {
        path: path.stat().st_ino for path in cache.iterdir() if path.suffix not in (".txt", ".xxh3")
    }
    assert sorted(path.suffix for path in made) == [
        ".bin",
        ".bin",
        ".idx",
        ".idx",
        ".order",
        ".order",
    ]
    damaged = next(cache.glob("*.order"))
    os.truncate(damaged, 100)
    megalith(*resume(), "--exit-interval", 4, "--metrics-file", "kept")
    assert [path for path, inode in made.items() if path.stat().st_ino != inode] in ([], [damaged])
    for name in ("unsaved", "kept"):
        assert losses(megalith.folder / name) == pytest.approx(
            losses(megalith.folder / "alone"), rel=1e-4
        )


def test_cached_tokens_are_mended_and_kept_when_they_are_named(megalith):
    (megalith.folder / "text.txt").write_text(TEXT * 500)
    megalith(*job(**LONG, save="run"))
    (tokens,) = megalith.folder.glob("run/data-cache/*.bin")
    whole, own = tokens.read_bytes(), tokens.with_name("my_text_document.bin")
    own.touch()
    os.truncate(tokens, 1000)
    megalith(*resume(), "--exit-interval", 3)
    megalith(*resume(), "--exit-interval", 4, "--data-path", tokens.with_suffix(""))
    assert tokens.read_bytes() == whole and own.exists()


@pytest.mark.parametrize("ending", ["bin", "idx", "order"])
def test_damage_that_keeps_a_cached_files_size_and_time_is_mended(megalith, ending):
    (megalith.folder / "text.txt").write_text(TEXT * 500)
    megalith(*job(**LONG, save="run"))
    (path,) = megalith.folder.glob(f"run/data-cache/*.{ending}")
    whole, before = path.read_bytes(), path.stat()
    with path.open("r+b") as file:
        file.seek(len(whole) // 2)
        file.write(bytes([whole[len(whole) // 2] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    megalith(*resume(), "--exit-interval", 3)
    assert path.read_bytes() == whole

    # A file that was only touched is read again, and stays.
    inode = path.stat().st_ino
    path.touch()
    megalith(*resume(), "--exit-interval", 4)
    assert path.stat().st_ino == inode


def test_a_file_that_changes_is_checked_again(megalith):
    (megalith.folder / "text.txt").write_text(TEXT * 250)
    megalith(
        "preprocess", "--input", "text.txt", "--output-prefix", "p", "--tokenizer-type", "bytes"
    )
    time.sleep(3.1)  # A newer file's timestamp is not trusted.
    words = job(**LONG, data_path="p", vocab_size=257, save="run")
    order = megalith.json("plan", *words[1:])["sample_order"]
    megalith(*words)
    assert (megalith.folder / "run/data-cache/checked-files.txt").exists()
    assert (
        order["cache_bytes"] == next(megalith.folder.glob("run/data-cache/*.order")).stat().st_size
    )
    with (megalith.folder / "p_text_document.bin").open("r+b") as tokens:
        tokens.write(b"x\0y\0")
    assert "not that run's" in megalith.error(*resume())
