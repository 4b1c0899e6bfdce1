"""`plan`. test_layouts.py checks each of its layouts' plans against the run."""

import json
import shlex

import pytest
from support.runs import json_lines, tiny

LINE = (
    "plan --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64 "
    "--group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm "
    "--position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights "
    "--vocab-size 32000 --seq-length 4096 --micro-batch-size 1 --bf16"
)
LLAMA_70B = LINE.split()
PARAMETERS = 68_976_648_192  # As Meta's weights have.
STATE = ("weights_bytes", "gradients_bytes", "optimizer_bytes")


@pytest.mark.parametrize(
    ("stage", "whole", "split"), [(0, 18, 0), (1, 6, 12), (2, 2, 16), (3, 0, 18)]
)
def test_state_is_what_the_zero_paper_counts(megalith, stage, whole, split):
    """With fp32 gradients: 2 bytes of weight, 4 of gradient and 12 of optimizer."""
    plan = megalith.json(*LLAMA_70B, "--world-size", 64, "--zero-stage", stage)
    assert plan["parameters"] == PARAMETERS
    assert len(plan["ranks"]) == 64
    rank = plan["ranks"][63]
    expected = PARAMETERS * (whole + split / 64)
    assert sum(rank[kind] for kind in STATE) == pytest.approx(expected, rel=1e-3)
    parts = {key: size for key, size in rank.items() if key.endswith("_bytes")}
    assert sum(parts.values()) == 2 * rank["peak_bytes"] + rank["device_bytes"]


def test_bytes_sent_are_a_ring_all_reduce_of_the_gradients(megalith):
    plan = megalith.json(*LLAMA_70B, "--world-size", 8, "--global-batch-size", 64)
    assert plan["bytes_sent"] == pytest.approx(2 * 7 / 8 * 4 * PARAMETERS, rel=1e-3)


def test_every_listed_layout_fits_when_its_flags_are_given(megalith):
    job = [*LLAMA_70B, "--world-size", 1024, "--global-batch-size", 512]
    layouts = megalith.json(*job, "--device-memory", "80GiB")["layouts"]
    assert len(layouts) > 5
    times = [layout["relative_time"] for layout in layouts]
    assert times == sorted(times)
    for layout in layouts:
        plan = megalith.json(*job, *layout["flags"].split())
        most = max(rank["device_bytes"] for rank in plan["ranks"])
        assert most == layout["device_bytes"] <= 78 * 2**30
        assert plan["pipeline_bubble"] == layout["pipeline_bubble"]


def test_the_default_micro_batch_suits_the_card_and_still_repeats(megalith):
    job = "plan --vocab-size 50257 --num-layers 12 --hidden-size 768 --seq-length 4096"
    job += " --global-batch-size 64 --device-memory"
    sizes = []
    for memory in ("6GiB", "10GiB", "80GiB"):
        plan = megalith.json(*job.split(), memory)
        assert plan["fits"] and plan["global_batch_size"] == 64
        assert plan["has_room_to_repeat"]
        (row,) = plan["layouts"]
        assert row["micro_batch_size"] == plan["micro_batch_size"]
        assert row["device_bytes"] == plan["ranks"][0]["device_bytes"]
        sizes.append(plan["micro_batch_size"])
    assert sizes[0] < sizes[1] < sizes[2] == 8
    assert megalith.json(*job.split(), "80GiB", "--device", "cpu")["micro_batch_size"] == 1


def test_a_listed_layout_is_what_its_flags_give(megalith):
    job = "plan --vocab-size 50257 --num-layers 12 --hidden-size 768 --seq-length 1024"
    job += " --global-batch-size 256 --world-size 4 --device-memory 16GiB"
    rows = megalith.json(*job.split())["layouts"]
    assert len({row["micro_batch_size"] for row in rows}) > 1
    for row in rows:
        again = megalith.json(*job.split(), *row["flags"].split())
        assert again["micro_batch_size"] == row["micro_batch_size"]
        assert max(rank["device_bytes"] for rank in again["ranks"]) == row["device_bytes"]


def test_the_card_leaves_the_global_batch_of_examples_alone(megalith, checkpoint):
    (megalith.folder / "a.jsonl").write_text(json_lines([{"prompt": "a", "completion": "b"}] * 400))
    job = ["plan", "--load", checkpoint, "--lora-rank", 2, "--data-path", "a.jsonl"]
    batch = megalith.json(*job)["global_batch_size"]
    plan = megalith.json(*job, "--device-memory", "80GiB")
    assert plan["global_batch_size"] == plan["layouts"][0]["global_batch_size"] == batch


def test_a_large_workspace_is_shown_to_be_optional(megalith):
    text = megalith(*LLAMA_70B, "--world-size", 8).stdout
    assert "Where that much is not free, attention takes up to" in text


def test_when_nothing_fits_the_nearest_is_named(megalith):
    words = [*LLAMA_70B, "--world-size", 2, "--device-memory", "8 GB"]
    assert megalith.json(*words)["layouts"] == []
    assert "No layout fits. The least is" in megalith(*words).stdout


def test_it_needs_no_data_or_weights_and_writes_nothing(megalith, checkpoint):
    for path in checkpoint.glob("*.safetensors"):
        path.unlink()
    before = sorted(megalith.folder.rglob("*"))
    loaded = megalith.json("plan", "--load", checkpoint, "--data-path", "gone", "--save", "new")
    words = tiny(data_path="gone", vocab_size=257, tokenizer_model="gone.json")[1:]
    assert loaded["parameters"] == megalith.json("plan", *words)["parameters"]
    assert sorted(megalith.folder.rglob("*")) == before


@pytest.mark.parametrize("size", ["80", "lots", "80 GiBs", "-1GB", ""])
def test_a_size_without_sense_is_refused(megalith, size):
    assert "80GiB" in megalith.error(*LLAMA_70B, f"--device-memory={size}")


@pytest.mark.parametrize(
    ("flags", "config", "weight_bytes"),
    [
        ([], None, 2),
        (["--fp32"], None, 4),
        (["--device", "cpu"], None, 4),
        (["--deepspeed_config", "ds.json"], {"gradient_clipping": 1}, 4),
        (["--deepspeed_config", "ds.json", "--deepspeed"], {"train_batch_size": 1}, 4),
        (["--deepspeed_config", "ds.json"], {"bf16": {"enabled": "auto"}}, 2),
        (["neox.yml"], {"num_layers": 80}, 4),
    ],
)
def test_it_assumes_bf16_unless_a_config_has_its_own_default(megalith, flags, config, weight_bytes):
    for name in ("ds.json", "neox.yml"):
        (megalith.folder / name).write_text(json.dumps(config))
    plan = megalith.json("plan", *flags, *LLAMA_70B[1:-1])
    per_parameter = plan["ranks"][0]["weights_bytes"] / plan["parameters"]
    assert per_parameter == pytest.approx(weight_bytes, rel=1e-3)


def test_long_rows_count_the_scores_that_attention_keeps_if_they_fit(megalith):
    job = [*LLAMA_70B, "--world-size", 64, "--zero-stage", 3, "--recompute-granularity", "full"]
    job += ["--seq-length", 16384]
    scores = 2 * 64 * 16384**2
    roomy = megalith.json(*job, "--device-memory", "180GiB")
    assert roomy["has_room_to_repeat"]
    assert scores < roomy["attention_workspace_bytes"] < 1.1 * scores
    parts = ("attention_workspace_bytes", "cublaslt_workspace_bytes", "nccl_bytes")
    assert all(roomy[part] > 0 for part in parts)
    assert roomy["reserve_bytes"] == sum(roomy[part] for part in parts) + 2 * 2**30

    needed = roomy["ranks"][0]["device_bytes"] + roomy["reserve_bytes"]
    tight = [*job, "--device-memory", f"{(needed >> 30) - 1}GiB"]
    plan = megalith.json(*tight)
    assert (plan["fits"], plan["has_room_to_repeat"]) == (True, False)
    assert plan["attention_workspace_bytes"] < scores / 10
    assert "in any order" in megalith(*tight).stdout
    assert "in any order" not in megalith(*tight, "--deterministic-mode").stdout
    assert megalith.json(*job, "--device", "cpu")["reserve_bytes"] == 0


def test_the_two_flags_on_repeating_exclude_each_other(megalith):
    words = tiny(data_path="text.txt")
    (megalith.folder / "text.txt").write_text("Some text to read. " * 200)
    message = megalith.error(*words, "--deterministic-mode", "--allow-nondeterministic")
    assert "--deterministic-mode contradicts --allow-nondeterministic" in message


def test_a_gpu_gets_an_estimate_and_one_command_that_plans_the_same(megalith):
    job = "--num-layers 16 --hidden-size 4096 --vocab-size 32000 --seq-length 4096"
    job += " --global-batch-size 64 --train-iters 500 --mock-data"
    words = ["plan", *job.split(), "--gpu", "a100-40gb", "--world-size", 16]
    plan = megalith.json(*words)
    best, speed = plan["layouts"][0], plan["layouts"][0]["estimate"]
    assert speed["tokens_per_second"] == pytest.approx(64 * 4096 / speed["step_seconds"])
    assert speed["gpu_hours"] == pytest.approx(16 * 500 * speed["step_seconds"] / 3600)
    assert speed["days"] == pytest.approx(speed["gpu_hours"] / 16 / 24) and 0.3 < speed["mfu"] < 0.8
    again = megalith.json("plan", *shlex.split(plan["command"])[2:])
    assert max(rank["device_bytes"] for rank in again["ranks"]) == best["device_bytes"]
    assert len(again["ranks"]) == 16

    text = megalith(*words).stdout
    assert text.splitlines()[-1].strip() == plan["command"] and "Estimated" in text
    table = text[text.index(" TP ") :].split("\n\n")[0]
    assert max(map(len, table.splitlines())) <= 80
    slow = megalith.json(*words, "--internode-bandwidth", 10)["layouts"][0]
    assert slow["pipeline_parallel"] > 1 and slow["estimate"]["days"] > speed["days"]
