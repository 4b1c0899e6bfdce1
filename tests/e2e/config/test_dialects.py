"""Megatron's flags, as its scripts pass them."""

import shutil
import subprocess

import pytest
from support.runs import GOLDENS, ROOT, beside, edit_json, json_lines, resume, tiny


def test_the_reference_page_is_current(megalith):
    printed = subprocess.check_output(beside(megalith, "print_reference"))
    assert printed == (ROOT / "docs/reference.md").read_bytes()


def test_megatron_flags_are_honoured_listed_or_refused_by_name(megalith, text):
    idle = ["--use-mcore-models", "--transformer-impl", "local", "--profile-ranks", 0, 1]
    log = megalith(*tiny(), *idle, "--num-experts", 1, "--optimizer", "adam").stderr
    assert "no effect here: --transformer-impl, --use-mcore-models, --profile-ranks\n" in log
    assert "FSDP" in megalith.error(*tiny(use_torch_fsdp2=True))
    assert "use --micro-batch-size" in megalith.error(*tiny(batch_size=2))
    assert "did you mean --overlap-grad-reduce?" in megalith.error(*tiny(overlap_grad_reduse=True))


def test_one_message_names_every_flag_that_cannot_be_used(megalith):
    bad = ["--site-tag", "a", "--mtp-num-layers", 8, "--squared-relu", "--pager=b", "--offset", -1]
    message = megalith.error(*tiny(position_embedding_type="alibi"), *bad)
    assert "6 settings cannot be used" in message
    names = ["--site-tag", "--mtp-num-layers", "--squared-relu", "--pager", "--offset", "alibi"]
    assert all(name in message for name in names)


def test_flags_that_cannot_matter_are_listed_and_change_nothing(megalith, text):
    idle = [
        "--moe-router-topk",
        2,
        "--moe-grouped-gemm",
        "--fp8-recipe=delayed",
        "--mtp-num-layers",
    ]
    idle += [0, "--wandb-tags", "a", "b", "--rotary-percent", 0.5, "--rope-scaling-factor", 4]
    done = megalith(*tiny(), *idle)
    assert done.stdout == megalith(*tiny()).stdout
    (listed,) = [line for line in done.stderr.splitlines() if "no effect here" in line]
    for name in ["--moe-router-topk 2", "--moe-grouped-gemm", "--fp8-recipe", "--wandb-tags"]:
        assert name in listed
    assert "--rotary-percent (without rotary" in listed and "--rope-scaling-factor" in listed
    assert "FP4" in megalith.error(*tiny(fp4_format="e2m1", fp4_recipe="nvfp4"))


def test_a_negative_eval_iters_is_no_validation(megalith, text):
    assert "validation_loss" in megalith.json(*tiny(split="8,2,0", eval_iters=1))
    assert "validation_loss" not in megalith.json(*tiny(split="8,2,0", eval_iters=-1))


@pytest.mark.parametrize(
    "change",
    [
        {"is_causal": False},
        {"per_layer_config": {"0": {"rms_norm_eps": 1}}},
        {"attention_chunk_size": 4},
        {"rope_parameters": {"full_attention": {"rope_theta": 5}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_key_of_config_json_that_changes_the_maths_is_refused(megalith, change):
    model = shutil.copytree(GOLDENS / "qwen3", megalith.folder / "model")
    edit_json(model / "config.json", lambda config: config.update(change))
    assert f'"{next(iter(change))}" is' in megalith.error("plan", "--load", "model")


def test_what_scripts_leave_on_the_line(megalith, resolved, text):
    config = resolved(*tiny(train_iters="1_000"), "--num_gpus", 2)
    assert config["--global-batch-size"] == "4"
    megalith(*tiny(split="'9,1,0'"))
    assert "leave that word out" in megalith.error("train", "pretrain_gpt.py", *tiny()[1:])
    assert "--deepspeed_config ds.json" in megalith.error(*tiny(), "--deepspeed", "ds.json")
    assert "run" in megalith.error(*tiny(load="run", save="run", exit_on_missing_checkpoint=True))


def test_lengths_in_tokens(column, text):
    """A step is 64 tokens."""
    words = tiny(
        train_iters=100, train_tokens=300, lr_warmup_tokens=128, lr_decay_tokens=384, lr=1e-3
    )
    assert column("learning_rate", *words) == pytest.approx([0, 5e-4, 1e-3, 7.5e-4, 5e-4])


def test_a_null_tokenizer_is_a_vocabulary_size(resolved):
    config = resolved(
        "train", "--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", 50
    )
    assert (config["--vocab-size"], config["--eod-id"]) == ("50", "49")


def test_a_time_limit_stops_every_rank_at_one_step(megalith, text):
    words = tiny(exit_duration_in_mins=0, nproc_per_node=2, save="run")
    assert megalith.json(*words)["checkpoint"] == "run/iter_0000001"


def test_checkpoints_without_the_optimizer(megalith, text):
    megalith(*tiny(save="run", no_save_optim=True, exit_interval=4))
    assert not list(text.parent.glob("run/*/optimizer*"))
    assert "no optimizer state" in megalith.error(*resume())
    assert "moments start afresh" in megalith(*resume(), "--no-load-optim").stderr
    words = [*resume("new"), *tiny(pretrained_checkpoint="run", exit_interval=2)[1:]]
    assert "starting from the weights of run" in megalith(*words).stderr
    assert "resuming new/iter_0000002" in megalith(*words).stderr


def test_documents_that_are_kept_apart_score_as_they_do_alone(megalith, checkpoint):
    """Each is 16 tokens with its end, and a window of 15 predicts all of one but its first."""
    documents = ["The mill stands", "A heron waits u", "Nobody has woun", "Rain is expecte"]

    def evaluate(texts, *flags):
        (megalith.folder / "d.jsonl").write_text(json_lines({"text": t} for t in texts))
        return megalith.json("eval", "--load", checkpoint, "--data-path", "d.jsonl", *flags)

    alone = sum(evaluate([document], "--seq-length", 15)["loss"] for document in documents) / 4
    apart = evaluate(documents, "--reset-position-ids", "--reset-attention-mask", "--eod-mask-loss")
    assert (apart["tokens"], apart["loss"]) == (60, pytest.approx(alone, rel=1e-6))
    for flag in ("--reset-position-ids", "--reset-attention-mask"):
        assert evaluate(documents, flag, "--eod-mask-loss")["loss"] != pytest.approx(
            alone, rel=1e-6
        )
