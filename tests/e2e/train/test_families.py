"""Each family from fresh weights, under the parallel layouts, packing and resumes.

tests/train/parity_test.cc and tests/peers/test_families.py compare them with transformers.
"""

import json
import random
import subprocess

import pytest
from support.families import COMMON, FAMILIES, MIXTURES
from support.runs import TEXT, contents, json_lines, latest, resume, steps

RUN = """--data-path text.txt --seq-length 24 --global-batch-size 4 --micro-batch-size 1
    --train-iters 3 --lr 0.005 --eval-iters 0 --adam-eps 1e-4"""
TENSOR = "--tensor-model-parallel-size"
LAYOUTS = [
    f"--nproc-per-node 4 {TENSOR} 4",
    f"--nproc-per-node 4 {TENSOR} 2 --sequence-parallel --tp-comm-overlap --zero-stage 3",
    "--nproc-per-node 4 --pipeline-model-parallel-size 2 --recompute-granularity full "
    "--context-parallel-size 2 --micro-batch-size 2",
]
# Context ranks hold copies of a key head, and divide the experts.
CONTEXT = f"--nproc-per-node 4 {TENSOR} 2 --sequence-parallel --context-parallel-size 2"
EXPERTS = f"{CONTEXT} --expert-model-parallel-size 2 --zero-stage 2"


def fresh(megalith, config):
    (megalith.folder / "text.txt").write_text(TEXT)
    (megalith.folder / "shape.json").write_text(json.dumps(config))
    return ["--model-config", "shape.json", *RUN.split()]


def numbers(megalith, *words):
    """Each step's loss and norm. The memory must be as planned."""
    result = megalith.json("train", *words, "--metrics-file", "m", "--no-save")
    plan = megalith.json("plan", *words, "--no-save", "--device", "cpu")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]
    return [row[field] for row in steps(megalith.folder / "m") for field in ("loss", "grad_norm")]


@pytest.mark.parametrize("family", FAMILIES)
def test_layouts_match_one_process(megalith, family):
    words = [
        *fresh(megalith, FAMILIES[family]),
        "--hidden-dropout",
        0.1,
        "--attention-dropout",
        0.1,
    ]
    alone = numbers(megalith, *words)
    for layout in LAYOUTS + [EXPERTS] * (family in MIXTURES):
        assert numbers(megalith, *words, *layout.split()) == pytest.approx(alone, rel=1e-4), layout


@pytest.mark.parametrize(
    "layout",
    [
        "--pipeline-model-parallel-size 4",
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --zero-stage 2",
        f"{TENSOR} 2 --zero-stage 3 --offload-optimizer --offload-param",
    ],
)
def test_shared_keys_and_per_layer_inputs_cross_stages(megalith, layout):
    words = fresh(megalith, FAMILIES["gemma4_small"] | {"num_key_value_heads": 1})
    spread = numbers(megalith, *words, "--nproc-per-node", 4, *layout.split())
    assert spread == pytest.approx(numbers(megalith, *words), rel=1e-4)


@pytest.mark.parametrize(
    "family", ["gemma4", "gemma4_small", "olmo2", "qwen3_5", "gpt_oss", "deepseek_v3"]
)
def test_adapters_and_resumes_under_tensor_ranks(megalith, family):
    layout = (EXPERTS if family in MIXTURES else LAYOUTS[0] + " --sequence-parallel").split()
    words = fresh(megalith, FAMILIES[family])
    megalith("train", *words, *layout, "--save", "base")
    megalith("train", *words, *layout, "--save", "run", "--exit-interval", 2)
    megalith(*resume(), *layout, "--model-config", "shape.json")
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "base"))

    lora = ["--load", "base", "--lora-rank", 3, "--data-kind", "documents", *RUN.split()]
    assert numbers(megalith, *lora, *layout) == pytest.approx(numbers(megalith, *lora), rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_rows_match_rows_run_singly(megalith, family):
    megalith("train", *fresh(megalith, FAMILIES[family]), "--save", "base")
    lot = random.Random(0)
    rows = [{"input_ids": lot.choices(range(256), k=size)} for size in (2, 70, 3, 17, 40, 9, 33)]
    (megalith.folder / "rows.jsonl").write_text(json_lines(rows))
    words = "--load base --finetune --data-path rows.jsonl --split 1,0,0 --seq-length 96"
    words = [*words.split(), "--global-batch-size", 7, "--epochs", 1, "--micro-batch-size", 1]
    singly = numbers(megalith, *words, "--no-packing")
    assert numbers(megalith, *words) == pytest.approx(singly, rel=1e-5)
    if family in ("gemma4_small", "qwen3_5", "gpt_oss"):
        assert numbers(megalith, *words, *CONTEXT.split()) == pytest.approx(singly, rel=1e-4)


@pytest.mark.parametrize("family", ["gemma4_small", "phi3", "qwen3_5"])
def test_a_batch_in_a_small_cache_gives_each_prompts_own_text(megalith, family):
    megalith("train", *fresh(megalith, FAMILIES[family]), "--save", "base")
    prompts = ["The", "A heron waits under the bridge. Nobody has", "Rain is e", "The mill stands"]
    (megalith.folder / "prompts.txt").write_text("\n".join(prompts))
    words = ["generate", "--load", "base", "--temperature", 0, "--max-new-tokens", 40]
    words += ["--ignore-eos", "--json"]
    alone = [json.loads(megalith(*words, "--prompt", each).stdout)["tokens"] for each in prompts]
    for cache in ("1MiB", "130KiB" if family == "gemma4_small" else "24KiB"):
        lines = megalith(*words, "--prompt-file", "prompts.txt", "--cache-size", cache).stdout
        assert [json.loads(line)["tokens"] for line in lines.splitlines()] == alone


def test_a_save_does_not_need_the_files_that_the_run_began_from(megalith):
    megalith("train", *fresh(megalith, FAMILIES["qwen3_5"]), "--save", "first")
    megalith("convert", "--load", "first", "--save", "base")
    base, values = megalith.folder / "base", random.Random(0).randbytes(100_000)
    header = {
        "mtp.table": {"dtype": "U8", "shape": [len(values)], "data_offsets": [0, len(values)]}
    }
    header = json.dumps(header).encode()
    (base / "more.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values)
    (base / "model.safetensors").rename(base / "text.safetensors")
    index = {
        "weight_map": {"model.norm.weight": "text.safetensors", "mtp.table": "more.safetensors"}
    }
    (base / "model.safetensors.index.json").write_text(json.dumps(index))

    words = ["train", "--load", "base", *RUN.split(), "--train-iters", 10**6, "--save", "run"]
    with subprocess.Popen(
        megalith.command(*words), cwd=megalith.folder, stderr=subprocess.PIPE
    ) as run:
        next(line for line in run.stderr if b"lm loss" in line)
        (base / "more.safetensors").write_bytes(b"")
        run.terminate()
        run.communicate()
    assert (
        (latest(megalith.folder / "run") / "model-copied.safetensors").read_bytes().endswith(values)
    )


def test_a_tool_call_follows_gemma_4s_empty_thought(megalith):
    megalith("train", *fresh(megalith, FAMILIES["gemma4"]), "--save", "base")
    thought = "<|channel>thought\n<channel|>"
    template = "{% for m in messages %}<|turn>{{ m.role }}\n{% for c in m.tool_calls %}"
    template += "<|tool_call>{{ c.function.name }}{% endfor %}{{ m.content }}<turn|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|turn>assistant\n" + thought + "{% endif %}"
    (megalith.folder / "chat.jinja").write_text(template)
    call = {"type": "function", "function": {"name": "find", "arguments": {}}}
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]
    (megalith.folder / "chat.jsonl").write_text(json_lines([{"messages": turns}]))
    words = (
        "--load base --finetune --train-data-path chat.jsonl --chat-template chat.jinja --dry-run"
    )
    (example,) = megalith.json("train", *words.split(), "--add-special-tokens", "<turn|>")[
        "examples"
    ]
    assert "<channel|>[[<|tool_call>find" in example["text"]


def test_everything_that_a_config_lacks_is_in_one_message(megalith):
    config = COMMON | {"model_type": "llama", "hidden_act": "relu2", "num_local_experts": 8}
    config |= {"rope_scaling": {"rope_type": "dynamic"}, "quantization_config": {"bits": 4}}
    message = megalith.error("plan", *fresh(megalith, config))
    for key in ("hidden_act", "num_local_experts", "rope_scaling", "quantization_config"):
        assert f'"{key}" is' in message


def test_a_config_must_suit_the_tokenizer_and_the_checkpoint(megalith):
    words = fresh(megalith, FAMILIES["olmo2"] | {"vocab_size": 100, "eos_token_id": 1})
    assert "vocab_size of 100, and the tokenizer has" in megalith.error("train", *words)
    megalith("train", *fresh(megalith, FAMILIES["olmo2"]), "--save", "run")
    for other in (FAMILIES["olmo3"], FAMILIES["olmo2"] | {"tie_word_embeddings": True}):
        words = [*fresh(megalith, other), "--load", "run"]
        assert "contradicts the loaded model" in megalith.error("train", *words)
    assert "use --to hf" in megalith.error(
        "convert", "--load", "run", "--save", "m", "--to", "megatron"
    )
