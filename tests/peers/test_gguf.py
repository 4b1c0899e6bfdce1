"""GGUF files, as llama.cpp runs them and as the `gguf` package reads them."""

import json
import os
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from peers.test_tokenizers import (
    SAMPLES,
    byte_level,
    llama2,
    llama3,
    qwen,
    run_tokenizer,
    split_then_bytes,
)
from support.families import COMMON, FAMILIES, FULL, SLIDING, YARN
from support.published import GPT2, SMOL, published_tokenizer
from support.runs import TEXT, json_lines, tiny
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

CONTEXT = 64
WIDE = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
LONGROPE = {"type": "su", "short_factor": [1.0, 1.5, 2, 2], "long_factor": [3.0, 9.0, 9, 9]}
CONFIGS = {
    **{
        name: config | WIDE | ({"head_dim": 32} if "head_dim" in config else {})
        for name, config in FAMILIES.items()
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 261,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
    },
    "gpt_neox": COMMON | WIDE | {"model_type": "gpt_neox", "tie_word_embeddings": True},
    "llama": COMMON
    | WIDE
    | {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "llama_yarn": COMMON
    | WIDE
    | {"model_type": "llama", "rope_scaling": YARN | {"beta_fast": 2.0}},
    "mistral": COMMON | WIDE | {"model_type": "mistral", "sliding_window": CONTEXT},
    "qwen2": COMMON
    | WIDE
    | {"model_type": "qwen2", "rope_scaling": YARN | {"attention_factor": 1.5}},
    "qwen3": COMMON | WIDE | {"model_type": "qwen3", "head_dim": 32},
}
for name in ("gemma4", "gemma4_small", "gemma4_moe"):
    CONFIGS[name] |= {"global_head_dim": 64}
CONFIGS["gpt_oss"] |= {"swiglu_limit": 7.0, "rope_scaling": YARN}
CONFIGS["moonlight"] = CONFIGS["deepseek_v3"] | {"q_lora_rank": None, "rope_scaling": None}
CONFIGS["phi3"] |= {"partial_rotary_factor": 0.5, "rope_scaling": LONGROPE}
CONFIGS["smollm3"] |= {"num_hidden_layers": 4, "no_rope_layer_interval": 4}
CONFIGS["olmo2"] |= {"attention_bias": False}
for name in ("qwen3_5", "qwen3_5_moe"):
    CONFIGS[name] |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
CONFIGS["qwen3_moe"] |= {"decoder_sparse_step": 1, "norm_topk_prob": True}


def llama_cpp(tool, *words, **options):
    if "MEGALITH_LLAMA_CPP" not in os.environ:
        pytest.skip("there is no micromamba to install llama.cpp with")
    command = [Path(os.environ["MEGALITH_LLAMA_CPP"], tool), *map(str, words)]
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done


def their_ids(path, text):
    done = llama_cpp(
        "llama-tokenize",
        "-m",
        path,
        "--stdin",
        "--ids",
        "--no-escape",
        "--log-disable",
        input=text.encode(),
    )
    return json.loads(done.stdout)


def assert_same_perplexity(megalith, model, path, text, chunks):
    """llama.cpp scores all but the first of the second half of each chunk."""
    (megalith.folder / "scored.txt").write_text(text)
    words = [
        "-m",
        path,
        "-f",
        megalith.folder / "scored.txt",
        "-c",
        CONTEXT,
        "-b",
        CONTEXT,
        "--chunks",
        chunks,
        "-t",
        1,
        "--no-warmup",
    ]
    done = llama_cpp("llama-perplexity", *words, "--fit", "off")
    # It may exit before it has printed its last figures.
    count, theirs = re.findall(rb"\[(\d+)\]([\d.]+),", done.stdout + done.stderr)[-1]
    chunks, theirs = int(count), float(theirs)
    ids, skipped = their_ids(path, text), CONTEXT // 2 + 1
    rows = [ids[at : at + CONTEXT] for at in range(0, chunks * CONTEXT, CONTEXT)]
    rows = [{"input_ids": row, "labels": [-100] * skipped + row[skipped:]} for row in rows]
    (megalith.folder / "chunks.jsonl").write_text(json_lines(rows))
    ours = megalith.json("eval", "--load", model, "--data-path", "chunks.jsonl")["perplexity"]
    print(f"perplexity {ours:.4f}, and {theirs:.4f} in llama.cpp: {abs(theirs / ours - 1):.3%}")
    assert theirs == pytest.approx(ours, rel=0.005)


def train(megalith, config, steps=40):
    (megalith.folder / "text.txt").write_text(TEXT)
    (megalith.folder / "shape.json").write_text(json.dumps(config))
    words = """--model-config shape.json --data-path text.txt --tokenizer-type bytes
        --micro-batch-size 4 --lr 1e-2"""
    megalith(
        "train", *words.split(), "--seq-length", CONTEXT, "--train-iters", steps, "--save", "run"
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_llama_cpp_gives_our_perplexity(megalith, family):
    """The model has learnt its text, so that any fault in its maths costs much."""
    train(megalith, CONFIGS[family])
    assert megalith.json("convert", "--load", "run", "--save", "m.gguf")["type"] == "fp16"
    scored = TEXT[5000:].replace("river", "bridge")
    assert_same_perplexity(megalith, "run", megalith.folder / "m.gguf", scored, 12)


def test_a_real_model_with_its_template(megalith):
    tokenizer = published_tokenizer(SMOL)
    megalith("convert", "--load", SMOL, "--to", "gguf", "--save", "out")
    path = megalith.folder / "out/model.gguf"
    assert_same_perplexity(megalith, SMOL, path, Path(os.__file__).read_text()[:1500], 3)
    assert (
        megalith.json("inspect", "out")["metadata"]["tokenizer.chat_template"]
        == tokenizer.chat_template
    )
    modelfile = (megalith.folder / "out/Modelfile").read_text()
    assert modelfile.startswith(
        'FROM "./model.gguf"\nTEMPLATE """{{ if .System }}<|im_start|>system\n'
    )
    assert 'PARAMETER stop "<|im_end|>"' in modelfile


def gemma():
    file = json.loads(llama2().to_str())
    model = file["model"]
    model["merges"] = [pair for pair in model["merges"] if "\n" not in "".join(pair)]
    model["vocab"] = {
        re.sub("\n(?=.)|(?<=.)\n", "¶", text, flags=re.S): n for text, n in model["vocab"].items()
    }
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def cased(end, digits, **options):
    upper, lower, lead = (
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
        r"[^\r\n\p{L}\p{N}]?",
    )
    pattern = rf"{lead}{upper}*{lower}+{end}|{lead}{upper}+{lower}*{end}|{digits}"
    pattern += r"| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return byte_level(*split_then_bytes(pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+", **options))


BUILT = {
    "llama3": llama3,
    "qwen": qwen,
    "llama2": llama2,
    "gemma": gemma,
    "gemma4": gemma,
    "tekken": lambda: cased("", r"\p{N}"),
    "gpt-4o": lambda: cased(
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}", behavior="removed", invert=True
    ),
}


@pytest.mark.parametrize("name", [GPT2, "EleutherAI/pythia-70m", SMOL, "mistral", *BUILT])
def test_llama_cpp_tokenises_as_we_do(megalith, request, name):
    source = megalith.folder / "tokenizer"
    if name in BUILT:
        source.mkdir()
        tokenizer = BUILT[name]()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.save(str(source / "tokenizer.json"))
    elif name == "mistral":
        source = request.getfixturevalue("real_data") / "text/mistral_v1_tokenizer.model"
    else:
        published_tokenizer(source := name)
    shape = CONFIGS["gemma4" if name == "gemma4" else "qwen3"] | {"vocab_size": 50304}
    (megalith.folder / "shape.json").write_text(json.dumps(shape))
    (megalith.folder / "text.txt").write_text(TEXT)
    words = """--model-config shape.json --data-path text.txt --seq-length 8 --train-iters 1
        --eval-iters 0 --no-save-optim --save run"""
    megalith("train", *words.split(), "--tokenizer-model", source)
    megalith("convert", "--load", "run", "--save", "m.gguf")

    # This version of llama.cpp has no NFC, and its patterns only approach Unicode's cases.
    text = " ".join(
        [*SAMPLES[:2], SAMPLES[5], "Café naïve Ελληνικά русский 日本語のテキスト、中文", TEXT[:300]]
    )
    (ours,), _ = run_tokenizer(megalith, [text], model=str(source))
    assert their_ids(megalith.folder / "m.gguf", text) == ours


def test_q8_0_is_the_packages_byte_for_byte(megalith):
    train(megalith, CONFIGS["gemma4_small"], steps=2)
    megalith("convert", "--load", "run", "--save", "f32.gguf", "--fp32")
    megalith("convert", "--load", "run", "--save", "q8.gguf", "--quantize", "q8_0")
    exact, small = (
        gguf.GGUFReader(megalith.folder / name).tensors for name in ("f32.gguf", "q8.gguf")
    )
    for values, tensor in zip(exact, small, strict=True):
        kind = "F32" if values.data.ndim == 1 else "F16" if values.data.shape[1] % 32 else "Q8_0"
        assert tensor.tensor_type.name == kind
        assert tensor.data.tobytes() == gguf.quantize(values.data, tensor.tensor_type).tobytes()
    assert {tensor.tensor_type.name for tensor in small} == {"F32", "F16", "Q8_0"}


def test_an_adapter_is_merged_first(megalith):
    train(megalith, CONFIGS["llama"], steps=1)
    words = f"""--load run --data-path text.txt --seq-length {CONTEXT} --lora-rank 4 --train-iters
        30 --lr 2e-2 --save adapter"""
    megalith("train", *words.split())
    megalith("convert", "--load", "adapter", "--save", "m.gguf")
    assert_same_perplexity(megalith, "adapter", megalith.folder / "m.gguf", TEXT, 4)


def test_inspect_reads_what_the_package_and_llama_cpp_write(megalith):
    train(megalith, CONFIGS["qwen3"] | {"hidden_size": 256}, steps=1)
    megalith("convert", "--load", "run", "--save", "m.gguf")
    llama_cpp("llama-quantize", megalith.folder / "m.gguf", megalith.folder / "q4.gguf", "Q4_K_M")
    report, theirs = (
        megalith.json("inspect", "q4.gguf"),
        gguf.GGUFReader(megalith.folder / "q4.gguf"),
    )
    assert [(t["name"], t["type"], t["shape"]) for t in report["tensors"]] == [
        (t.name, t.tensor_type.name, t.shape[::-1].tolist()) for t in theirs.tensors
    ]
    assert report["parameters"] == megalith.json("inspect", "run")["parameters"]

    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        writer = gguf.GGUFWriter(megalith.folder / "one.gguf", "llama")
        writer.add_tensor("t", np.zeros((32, size), np.uint8), raw_dtype=kind)
        (
            writer.write_header_to_file(),
            writer.write_kv_data_to_file(),
            writer.write_tensors_to_file(),
        )
        writer.close()
        (tensor,) = megalith.json("inspect", "one.gguf")["tensors"]
        assert tensor["shape"] == [32, block] and tensor["type"] in (kind.name, "unknown")
        if tensor["type"] != "unknown":
            os.truncate(
                megalith.folder / "one.gguf", (megalith.folder / "one.gguf").stat().st_size - 1
            )
            assert "ends before its last tensor" in megalith.error("inspect", "one.gguf")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FAMILIES["olmo2"], "biases"),
        (FAMILIES["qwen3_moe"], "layers without experts"),
        (FAMILIES["gpt_oss"], "swiglu_limit"),
        (FAMILIES["smollm3"], "every fourth layer"),
        (FAMILIES["qwen3_5"], "different sizes"),
        (FAMILIES["gemma3"] | {"layer_types": [FULL, SLIDING]}, "irregular"),
        (CONFIGS["qwen3"] | {"rope_scaling": LLAMA3}, "RoPE scaling"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(megalith, config, words):
    train(megalith, config, steps=1)
    assert words in megalith.error("convert", "--load", "run", "--save", "m.gguf")
    assert not list(megalith.folder.glob("m.*"))


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(megalith):
    (megalith.folder / "text.txt").write_text(TEXT)
    for n, tokenizer in enumerate([byte_level(*split_then_bytes(r"\p{L}+")), qwen()]):
        tokenizer.normalizer = normalizers.NFKC() if n else None
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.save(str(megalith.folder / "tokenizer.json"))
        megalith(*tiny(tokenizer_model="tokenizer.json", train_iters=1, save=f"run{n}"))
        assert "would misread text" in megalith.error(
            "convert", "--load", f"run{n}", "--save", "m.gguf"
        )
