#!/usr/bin/env python3
"""Writes the fuzzers' seeds that are not text into tests/goldens/seeds, with the real writers."""

import argparse
import collections
import gzip
import io
import json
import pickle
import socket
import struct
import tempfile
from pathlib import Path

import bitsandbytes.functional
import numpy
import pyarrow
import pyarrow.parquet
import safetensors.torch
import sentencepiece
import torch
import torch.distributed.checkpoint
import transformers

SEEDS = Path(__file__).resolve().parent.parent / "tests/goldens/seeds"
WIDTH, VOCAB = 4, 8
LAYER = {  # A Llama's tensors, under transformers' names and Megatron's.
    ("input_layernorm", "input_layernorm"): (WIDTH,),
    ("post_attention_layernorm", "post_attention_layernorm"): (WIDTH,),
    ("self_attn.o_proj", "self_attention.dense"): (WIDTH, WIDTH),
    ("mlp.down_proj", "mlp.dense_4h_to_h"): (WIDTH, WIDTH),
    **{(f"self_attn.{x}_proj", ""): (WIDTH, WIDTH) for x in "qkv"},
    **{(f"mlp.{x}_proj", ""): (WIDTH, WIDTH) for x in ("gate", "up")},
    ("", "self_attention.query_key_value"): (3 * WIDTH, WIDTH),
    ("", "mlp.dense_h_to_4h"): (2 * WIDTH, WIDTH),
}


def write(name: str, *parts: bytes) -> None:
    (SEEDS / name).parent.mkdir(parents=True, exist_ok=True)
    (SEEDS / name).write_bytes(b"\n=====\n".join(parts))


def saved(value: object, zipped: bool = True) -> bytes:
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def pickles() -> None:
    shared = [1.5, -(2**70), "naïve", b"\0", None]
    value = {"a": shared, "b": (shared, {1, 2}), 3: collections.OrderedDict(c=numpy.arange(2))}
    for protocol in (0, 2, 5):
        write(f"pickle/protocol-{protocol}", pickle.dumps(value, protocol))
    matrix = torch.arange(12.0).view(3, 4)
    views = {"w": torch.nn.Parameter(matrix), "t": [matrix.T[1:]], "h": matrix.bfloat16()}
    write("pickle/archive", saved(views))
    write("pickle/before-archives", saved(views, zipped=False))

    args = argparse.Namespace(
        num_layers=1,
        hidden_size=WIDTH,
        ffn_hidden_size=WIDTH,
        num_attention_heads=2,
        max_position_embeddings=8,
        swiglu=True,
        normalization="RMSNorm",
        position_embedding_type="rope",
        add_bias_linear=False,
    )
    body = {f"layers.0.{n}.weight": torch.ones(shape) for (_, n), shape in LAYER.items() if n}
    model = {
        "embedding": {"word_embeddings": {"weight": torch.ones(VOCAB, WIDTH)}},
        "encoder": {**body, "final_layernorm.weight": torch.ones(WIDTH)},
    }
    state = {"args": args, "checkpoint_version": 3.0, "model": {"language_model": model}}
    write("pickle/megatron", saved(state))


def tensor_files() -> None:
    mixed = {"a": torch.ones(2, 3).half(), "b": torch.ones(0), "c": torch.tensor(1)}
    write("safetensors/types", safetensors.torch.save(mixed, {"format": "pt"}))
    tensors = {f"model.layers.0.{n}.weight": torch.ones(s) for (n, _), s in LAYER.items() if n}
    tensors["model.embed_tokens.weight"] = torch.ones(VOCAB, WIDTH)
    tensors["model.norm.weight"] = torch.ones(WIDTH)
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "vocab_size": VOCAB,
        "tie_word_embeddings": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    }
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    files = [json.dumps(value).encode() for value in (config, index)]
    write("safetensors/llama", safetensors.torch.save(tensors), *files)

    name = "model.layers.0.mlp.up_proj.weight"
    fp8 = {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(2, 2)}
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [3, 2]}}
    write(
        "safetensors/fp8",
        safetensors.torch.save(tensors | fp8),
        json.dumps(config | blocks).encode(),
    )

    tensors[name], state = bitsandbytes.functional.quantize_4bit(
        tensors[name], blocksize=64, compress_statistics=True, quant_type="nf4"
    )
    tensors |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    four_bit = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    }
    config["quantization_config"] = four_bit | {"llm_int8_skip_modules": ["self_attn"]}
    write("safetensors/4-bit", safetensors.torch.save(tensors), json.dumps(config).encode())


def mxfp4() -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 2, "head_dim": 2}
    ones = [
        "hidden_layers",
        "attention_heads",
        "key_value_heads",
        "local_experts",
        "experts_per_tok",
    ]
    config = sizes | {f"num_{name}": 1 for name in ones} | {"model_type": "gpt_oss"}
    model = transformers.GptOssForCausalLM(transformers.AutoConfig.for_model(**config))
    tensors = {name: torch.ones_like(value).half() for name, value in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        rows = tensors.pop(name).shape[2]
        tensors[f"{name}_blocks"] = torch.ones(1, rows, 1, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.ones(1, rows, 1, dtype=torch.uint8)
    text = json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    write("safetensors/mxfp4", safetensors.torch.save(tensors), text.encode())


def distributed_metadata() -> None:
    with tempfile.TemporaryDirectory() as folder:
        state = {"weight": torch.ones(2, 3), "step": 1}
        torch.distributed.checkpoint.save(state, checkpoint_id=folder, no_dist=True)
        metadata = pickle.loads(Path(folder, ".metadata").read_bytes())
    metadata.storage_meta = None  # It names the folder.
    write("sides/metadata", b"", b"", pickle.dumps(metadata))


def token_files() -> None:
    for code, letter in ((8, "H"), (4, "i")):
        size = struct.calcsize(letter)
        fields = [1, code, 3, 3, *(2, 0, 3), *(0, 2 * size, 2 * size), *(0, 1, 3)]
        index = b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q3q", *fields)
        write(f"idx/type-{code}", index, struct.pack(f"<5{letter}", *range(5)))


def encodings() -> None:
    rows = '{"prompt": "Où?", "completion": "Here."}\r\n' * 2
    write("examples/gzip", gzip.compress(rows.encode(), mtime=0))
    write("examples/utf-16", rows.encode("utf-16"))


def sentence_pieces() -> None:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the heron waits there"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=20,
        normalization_rule_name="identity",
        user_defined_symbols=["<a>"],
        minloglevel=2,
    )
    write("tokenizer/sentencepiece", b"", b"", b"", b"", model.getvalue())


def meetings() -> None:
    def counted(data: bytes) -> bytes:
        return struct.pack("<I", len(data)) + data

    def say(kind: int, *fields: object) -> bytes:
        body = b"".join(counted(str(field).encode()) for field in fields)
        return b"\x89MGL" + counted(bytes([kind]) + body)

    status = b"".join(say(5, step, "the all-reduce", 900, 100 * step, 50) for step in range(4))
    endings = {
        "leaving": say(10),
        "dying": say(8, 11),
        "broken-link": say(9, "rank 1"),
        "abandoning": say(7, 1, "disk-full", "rank 2", "no room", "", -1),
    }
    for name, ending in endings.items():
        ranks = [say(1, "job", 3, rank, 1, "host", 40 + rank) + status for rank in range(3)]
        write(f"rendezvous/{name}", ranks[0] + status, ranks[1] + status, ranks[2] + ending)
    welcome = say(3, "192.0.2.1", "host", 40) + say(4) + say(6, 1, "key", "contents")
    write("rendezvous/stopping", welcome + say(2, 1, "host-oom", "rank 1", "killed", "", 1))


def columns() -> None:
    chats = [[{"role": "user", "content": "Hi", "weight": 0.5}, {"role": "assistant"}], None, []]
    table = pyarrow.table(
        {
            "messages": chats,
            "source": pyarrow.array(["a", None, "a"]).dictionary_encode(),
            "tools": pyarrow.array(["[]", '{"a": 1}', None], pyarrow.json_()),
            "counts": pyarrow.array([[("a", 1)], [], None], pyarrow.map_("string", "int8")),
            "view": pyarrow.array(["more than twelve bytes", "", None], pyarrow.string_view()),
        }
    )
    for codec in ("none", "snappy"):
        file = io.BytesIO()
        pyarrow.parquet.write_table(table, file, compression=codec, store_schema=codec != "none")
        write(f"columns/parquet-{codec}", file.getvalue())
    for name, start, packing in [
        ("stream", pyarrow.ipc.new_stream, None),
        ("feather", pyarrow.ipc.new_file, "lz4"),
    ]:
        file = io.BytesIO()
        options = pyarrow.ipc.IpcWriteOptions(compression=packing)
        with start(file, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=2)
        write(f"columns/{name}", file.getvalue())


def system_calls() -> None:
    page = 0x10000000  # As in tests/fuzz/tracer.cc.

    def call(name: str, arguments: list[int], *memory: bytes) -> bytes:
        """Each piece of memory starts 64 bytes after the last."""
        heading = struct.pack("<16s6q", name.encode(), *arguments, *[0] * (6 - len(arguments)))
        return heading + b"".join(piece.ljust(64, b"\0") for piece in memory)

    at = [page + 64 * i for i in range(4)]
    resolver = struct.pack("<H", socket.AF_INET) + struct.pack(">H4B", 53, 127, 0, 0, 1)
    question = struct.pack(">6H", 1, 256, 1, 0, 0, 0) + b"\1a\7example\0\0\1\0\1"
    message = struct.pack("<QQQQ", at[1], 16, at[2], 1)
    piece = struct.pack("<QQ", at[3], len(question))
    argv = struct.pack("<QQ", at[2], at[3])
    write(
        "tracer/network",
        call("socket", [socket.AF_INET, 2]),
        call("connect", [0, page, 16], resolver),
        call("sendto", [0, page, len(question)], question),
        call("sendmmsg", [0, page, 1], message, resolver, piece, question),
        call("bind", [0, page, 12], struct.pack("<H", socket.AF_UNIX) + b"\0hidden"),
    )
    write(
        "tracer/files",
        call("execve", [page, at[1], at[1]], b"/bin/sh", argv, b"-c", b"LD_PRELOAD=/tmp/x"),
        call("openat2", [-100, page, at[1], 0, 0, -2], b"../proc/self/x", struct.pack("<Q", 65)),
        call("renameat", [-100, page, 1, at[1]], b"/tmp/./a", b"b/../c"),
        call("mmap", [0, 4096, 7, 2, 1]),
    )


if __name__ == "__main__":
    pickles()
    tensor_files()
    mxfp4()
    distributed_metadata()
    token_files()
    encodings()
    sentence_pieces()
    meetings()
    columns()
    system_calls()
