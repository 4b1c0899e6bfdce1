"""Published models give the same text and perplexity here as in transformers, in fp32."""

import json
import math
import os
import re
import shutil

import pytest
from support.published import GPT2, SMOL, published_tokenizer
from support.pytorch import PROSE, both_losses, mean_loss, open_model
from support.runs import json_lines, losses
from transformers import AutoTokenizer

PROMPT = "The capital of France is"
# Real logits reach the hundreds or more, where one fp32 step is already 1e-5.
ROUNDING = 1e-4
# These take 14 GB to download, and 13 GB of memory.
LARGE = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
LARGE += ["ibm-granite/granite-3.1-1b-a400m-instruct"]
LARGE = LARGE if os.environ.get("MEGALITH_LARGE_MODELS") else []


def open_published(name):
    tokenizer = published_tokenizer(name)
    return open_model(name), tokenizer


@pytest.mark.parametrize("name", [GPT2, SMOL, "EleutherAI/pythia-70m", *LARGE])
def test_same_greedy_text_and_perplexity(megalith, name):
    tokenizer = published_tokenizer(name)
    flags = ["--prompt", PROMPT, "--temperature", 0, "--max-new-tokens", 24]
    ours = megalith.json("generate", "--load", name, *flags)
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    scored = megalith.json("eval", "--load", name, "--data-path", "prose.txt", "--seq-length", 101)

    model = open_model(name)  # Only now, so that one copy is in memory at a time.
    prompt = tokenizer(PROMPT, return_tensors="pt")
    (ids,) = model.generate(**prompt, do_sample=False, max_new_tokens=24)
    assert ours["tokens"] == ids[prompt.input_ids.shape[1] :].tolist()
    assert PROMPT + ours["text"] == tokenizer.decode(ids, skip_special_tokens=True)

    ids = [*tokenizer(PROSE).input_ids, tokenizer.eos_token_id]
    assert scored["tokens"] == len(ids) - 1
    assert scored["perplexity"] == pytest.approx(math.exp(mean_loss(model, ids, 101)), rel=ROUNDING)


def test_a_batch_of_chats_with_a_penalty(megalith):
    model, tokenizer = open_published(SMOL)
    system, questions = "Answer briefly.", ["Name a river.", "What is 2+2?", "Say 'été' thrice."]
    (megalith.folder / "questions.txt").write_text("\n".join(questions), encoding="utf-8")
    flags = """--prompt-file questions.txt --batch-size 2 --chat --temperature 0
        --repetition-penalty 1.3 --max-new-tokens 20 --json"""
    lines = megalith("generate", "--load", SMOL, "--system", system, *flags.split()).stdout
    for question, ours in zip(questions, map(json.loads, lines.splitlines()), strict=True):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        (ids,) = model.generate(
            **prompt, do_sample=False, repetition_penalty=1.3, max_new_tokens=20
        )
        new = ids[prompt.input_ids.shape[1] :]
        assert ours["tokens"] == new.tolist()
        assert ours["text"] == tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "untrained"),
    [(SMOL, []), (SMOL.removesuffix("-Instruct"), [1, 2]), ("EleutherAI/pythia-70m", [1])],
)
def test_only_marks_that_were_never_trained_get_rows(megalith, name, untrained):
    """Pythia's 1 is its padding, and its ids from 50,254 are added tokens for spaces."""
    marks = [i for i in published_tokenizer(name).added_tokens_decoder if i < 5 or i > 50_000]
    (megalith.folder / "a.jsonl").write_text(json_lines([{"input_ids": [500, *marks, 600]}]))
    flags = "--train-data-path a.jsonl --lora-rank 1 --train-iters 1"
    lines = megalith("train", "--no-save", "--load", name, *flags.split()).stderr.splitlines()
    said = "".join(line for line in lines if line.startswith("the base never trained"))
    assert [int(number) for number in re.findall(r"\((\d+)\)", said)] == untrained


def test_fine_tuned_gpt2_opens_in_transformers(megalith):
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    flags = (
        "--data-path prose.txt --split 1,0,0 --seq-length 64 --global-batch-size 1 "
        "--train-iters 2 --lr 1e-4 --save out"
    )
    folder = megalith.folder / megalith.json("train", "--load", GPT2, *flags.split())["checkpoint"]
    model, tokenizer = open_model(folder), AutoTokenizer.from_pretrained(folder)
    ours, loss = both_losses(megalith, folder, model, tokenizer, length=101)
    assert ours["loss"] == pytest.approx(loss, abs=ROUNDING)
    ids = [*tokenizer(PROSE).input_ids, tokenizer.eos_token_id]
    assert loss < mean_loss(open_model(GPT2), ids, length=101) - 0.1
    shutil.rmtree(folder)  # pytest keeps its folders, and this one takes 1.5 GB.


def test_a_young_adapter_counts_in_bf16_as_in_fp32(megalith):
    """After one step its terms are mostly below what a bf16 product's last place can show."""
    published_tokenizer(SMOL)
    (megalith.folder / "a.jsonl").write_text(json_lines([{"prompt": "Tell.", "completion": PROSE}]))
    flags = "--train-data-path a.jsonl --lora-rank 8 --lr-decay-style constant --train-iters 2"
    gains = {}
    for precision in ("fp32", "bf16"):
        words = [*flags.split(), "--global-batch-size", 1, "--metrics-file", precision]
        megalith("train", "--no-save", "--load", SMOL, *words, f"--{precision}")
        before, after = losses(megalith.folder / precision)
        gains[precision] = before - after
    assert gains["bf16"] == pytest.approx(gains["fp32"], rel=0.25) and gains["fp32"] > 0.03
