"""What `preprocess` writes, and a tokenizer with marks."""

import array
import itertools
import json
import struct

EOD, BOS, SEP = 256, 257, 258


def sequences(folder, prefix="p_text_document"):
    index = (folder / f"{prefix}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    ids = array.array({8: "H", 4: "i"}[code], (folder / f"{prefix}.bin").read_bytes())
    lengths = struct.unpack_from(f"<{count}i", index, 34)
    offsets = struct.unpack_from(f"<{count}q", index, 34 + 4 * count)
    starts = (offset // ids.itemsize for offset in offsets)
    return [ids[at : at + n].tolist() for at, n in zip(starts, lengths, strict=True)]


def write_token_file(prefix, documents):
    lengths = [len(ids) for ids in documents]
    count, offsets = len(lengths), itertools.accumulate(lengths[:-1], initial=0)
    index = b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{count}i", 1, 8, count, count + 1, *lengths)
    index += struct.pack(f"<{2 * count + 1}q", *(2 * at for at in offsets), *range(count + 1))
    prefix.with_suffix(".idx").write_bytes(index)
    prefix.with_suffix(".bin").write_bytes(array.array("H", itertools.chain(*documents)).tobytes())


def texts_of(megalith, *inputs, flags=(), **options):
    """The strings that `preprocess` finds, and its log."""
    words = ["--output-prefix", "p", "--tokenizer-type", "bytes", *flags]
    log = megalith("preprocess", "--input", *inputs, *words, **options).stderr
    return [bytes(ids).decode() for ids in sequences(megalith.folder)], log


def refusal_of(megalith, *inputs, flags=(), **options):
    words = ["--output-prefix", "p", "--tokenizer-type", "bytes", *flags]
    return megalith.error("preprocess", "--input", *inputs, *words, **options)


def write_tokenizer(folder, around="<s> $A", end="<eos>"):
    """A token for each byte, and then <eos>, <s> and <sep>. `around` is what it makes of a text."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    vocab = {chr(b if b in plain else 256 + others.index(b)): b for b in range(256)}
    ids = {"<eos>": EOD, "<s>": BOS, "<sep>": SEP}
    switches = dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)
    parts = [
        {"SpecialToken" if part in ids else "Sequence": {"id": part.lstrip("$"), "type_id": 0}}
        for part in around.split()
    ]
    tokenizer = {
        "added_tokens": [dict(id=i, content=t, special=True, **switches) for t, i in ids.items()],
        "pre_tokenizer": level,
        "decoder": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": parts,
            "special_tokens": {t: dict(id=t, ids=[i], tokens=[t]) for t, i in ids.items()},
        },
        "model": dict(type="BPE", vocab=vocab, merges=[]),
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if end:
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    return folder
