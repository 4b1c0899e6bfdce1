"""DeepSpeed's JSON, in files written here."""

import base64
import json
import math

import pytest
from support.runs import GOLDENS, resume, tiny


@pytest.fixture
def deepspeed(text):
    def write(config, **changes):
        (text.parent / "ds.json").write_text(config if type(config) is str else json.dumps(config))
        return [*tiny(**changes), "--deepspeed_config", "ds.json"]

    return write


@pytest.mark.parametrize(
    ("triad", "micro", "whole"),
    [
        ((24, 3, 4), 3, 24),
        ((24, 3, None), 3, 24),
        ((24, None, 4), 3, 24),
        ((None, 3, 4), 3, 24),
        ((24, None, None), 12, 24),
        ((None, 3, None), 3, 6),
        ((2.4e1, "auto", 4), 3, 24),
        (("auto", "auto", "auto"), 64, 128),
    ],
)
def test_the_batch_triad_counts_data_ranks(resolved, deepspeed, triad, micro, whole):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    words = deepspeed(dict(zip(keys, triad, strict=True)), micro_batch_size=None)
    config = resolved(*words, "--nproc-per-node", 4, "--tensor-model-parallel-size", 2)
    assert (int(config["--micro-batch-size"]), float(config["--global-batch-size"])) == (
        micro,
        whole,
    )


def test_flags_override_the_json_unless_deepspeed_is_given(megalith, resolved, deepspeed):
    config = {"gradient_clipping": 0.5, "optimizer": {"type": "adam", "params": {"eps": 1e-6}}}
    words = deepspeed(config, clip_grad=2)
    assert (
        "warning: flags override the config: --clip-grad 2 over gradient_clipping 0.5"
        in megalith(*words).stderr
    )
    assert (resolved(*words)["--clip-grad"], resolved(*words)["--adam-eps"]) == ("2", "1e-06")
    words.append("--deepspeed")
    assert "warning: --clip-grad 2 does nothing" in megalith(*words).stderr
    assert (resolved(*words)["--clip-grad"], resolved(*words)["--adam-eps"]) == ("0.5", "1e-08")
    words = [*deepspeed({"bf16": {"enabled": False}}), "--deepspeed"]
    assert "must agree" in megalith.error(*words, "--bf16")


def test_a_default_never_overrules_a_flag(resolved, deepspeed):
    typed = {"clip_grad": 0.5, "zero_stage": 1, "initial_loss_scale": 64, "hysteresis": 5}
    words = [*deepspeed({"fp16": {"enabled": True}}, **typed), "--deepspeed"]
    config = resolved(*words)
    assert {key: float(config["--" + key.replace("_", "-")]) for key in typed} == typed
    assert resolved(*words, "--loss-scale", 8)["--loss-scale"] == "8"
    assert "--bf16" in resolved(*deepspeed({"steps_per_print": 1}, bf16=True), "--deepspeed")


def test_only_deepspeeds_own_optimizer_decays_everything(resolved, deepspeed):
    block = {"optimizer": {"type": "AdamW"}}
    assert resolved(*deepspeed(block))["--weight-decay-on"] == "all"
    assert resolved(*deepspeed(block), "--deepspeed")["--weight-decay-on"] == "matrices"
    assert resolved(*deepspeed({"steps_per_print": 1}))["--weight-decay-on"] == "matrices"


def test_a_stored_run_keeps_its_clipping_and_its_decay(megalith, resolved, deepspeed):
    words = deepspeed({"optimizer": {"type": "AdamW"}}, save="run")
    megalith(*words, "--clip-grad", 0, "--weight-decay-on", "matrices", "--exit-interval", 2)
    config = resolved(*words, "--load", "run")
    assert (config["--clip-grad"], config["--weight-decay-on"]) == ("0", "matrices")
    # The first release stored no decay groups.
    old = ["--load", GOLDENS / "format-1/checkpoint", "--deepspeed_config", "ds.json"]
    assert resolved("train", *old)["--weight-decay-on"] == "matrices"


def test_a_limit_that_repeats_the_clipping_does_no_harm(megalith, deepspeed):
    optimizer = {"type": "Adam", "params": {"max_grad_norm": 0.5}}
    log = megalith(*deepspeed({"gradient_clipping": 0.5, "optimizer": optimizer})).stderr
    assert "no effect here, in ds.json: optimizer.params.max_grad_norm" in log
    assert "clipped at 1" in megalith.error(*deepspeed({"optimizer": optimizer}))


def test_one_message_names_every_bad_key(megalith, deepspeed):
    config = {"amp": {"enabled": True}, "gradient_cliping": 1, "optimizer": {"frobnicate": 1}}
    message = megalith.error(*deepspeed(config))
    assert all(key in message for key in ["amp.enabled", "gradient_cliping", "frobnicate"])


def test_print_config_says_where_each_value_is_from(megalith, deepspeed, checkpoint):
    words = deepspeed('{\n"zero_optimization": {"stage": 1}}', lr=0.1)
    lines = {
        " ".join(line.split()) for line in megalith(*words, "--print-config").stdout.splitlines()
    }
    assert {
        "--zero-stage 1 # ds.json:2: zero_optimization.stage",
        "--clip-grad 1 # DeepSpeed's default",
        "--lr 0.1 # the command line",
        "--ffn-hidden-size 64 # default",
        "--lr-decay-style linear # default",
    } <= lines
    config = megalith.json(*resume(), "--print-config")
    assert config["--seq-length"]["origin"] == "the checkpoint"
    assert config["--hidden-size"] == {"values": ["16"], "origin": "the loaded model"}


JSON = """{
\t// A comment.
\t"gradient_clipping":0.25, /* "x": {
*/ # Another.
\t"steps_per_print": 5e8,
}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(resolved, text, encoding, newline):
    (text.parent / "d s.json").write_text(JSON, encoding=encoding, newline=newline)
    assert (
        resolved(*tiny(deepspeed_config=None), "--deepspeed_config=d s.json")["--clip-grad"]
        == "0.25"
    )
    block = "num_layers: 3  # Block style.\ntrain-iters: 1_000\nno_weight_tying: yes\nseed: null\n"
    (text.parent / "é.yaml").write_text(block, encoding=encoding, newline=newline)
    config = resolved("train", "é.yaml")
    assert (config["--num-layers"], config["--train-iters"]) == ("3", "1000")
    assert "--untie-embeddings-and-output-weights" in config


@pytest.mark.parametrize(
    "name", ["run \N{ROCKET}", "é\N{CJK UNIFIED IDEOGRAPH-20BB7}", r"\ud83d\ude80"]
)
def test_any_text_that_python_dumps_is_read_back(megalith, deepspeed, name):
    assert f"got '{name}'" in megalith.error(*deepspeed({"train_batch_size": name}))


def test_a_comment_may_be_in_any_encoding(resolved, text):
    (text.parent / "a.yml").write_text("num_layers: 3  # Modèle réduit\n", encoding="latin-1")
    assert resolved("train", "a.yml")["--num-layers"] == "3"


def test_base64_in_place_of_a_path(resolved, text):
    encoded = base64.urlsafe_b64encode(JSON.encode()).decode()
    assert resolved(*tiny(), "--deepspeed_config", encoded)["--clip-grad"] == "0.25"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"gradient_cliping": 1},
            "ds.json:1: gradient_cliping is unknown; did you mean gradient_clipping?",
        ),
        ({"zero_optimization": {"frobnicate": 1}}, "zero_optimization.frobnicate is unknown"),
        ({"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 9}}}, "1-bit Adam"),
        ({"gradient_allreduce_op": "sum"}, "only mean will do"),
        ({"sparse_attention": {"mode": "fixed"}}, "sparse attention"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning.enabled is true"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme"),
        (
            {"zero_optimization": {"stage": 4}},
            "zero_optimization.stage: --zero-stage 4 is too large",
        ),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"train_batch_size": 5}, "--global-batch-size is from ds.json:1: train_batch_size"),
        ('{"train_batch_size": $BATCH}', "ds.json:1: `$BATCH}` has no quotes"),
        ('{"fp16": {},\n"fp16": {}}', "ds.json:2: fp16 is set twice"),
        ('{"seed": 1\n"fp16": {}\n"seed": 1}', "ds.json:3: seed is set twice"),
        ('{"fp16": {\n"enabled": true\n', "missing comma, quote or bracket"),
        ('{\n"gradient_clipping": ,}', "ds.json:2: a key has no value"),
        ({"bf16": {"enable": True}}, "did you mean bf16.enabled?"),
        ({"fp16": True}, '{"enabled": true}'),
        ({"optimizer": {"params": {"learning_rate": 1}}}, "learning_rate is unknown"),
        ({"scheduler": {"params": {"warmup_num_steps": 1}}}, "add scheduler.type"),
        ("", "holds no settings"),
        ("[" * 10_000, "ds.json:1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_json_is_named(megalith, deepspeed, config, message):
    assert message in megalith.error(*deepspeed(config))


def test_features_that_are_off_and_foreign_keys_do_no_harm(megalith, deepspeed):
    config = {
        "curriculum_learning": {"enabled": False, "min_difficulty": 8},
        "my_team": {"owner": "x"},
    }
    log = megalith(*deepspeed(config)).stderr
    assert "no effect here, in ds.json: curriculum_learning.*" in log
    assert "warning: ds.json:1: my_team.owner is unknown" in log


LOG = [math.log(k + 1) / math.log(4) for k in range(4)]


@pytest.mark.parametrize(
    ("kind", "params", "shares"),
    [
        ("WarmupLR", {"warmup_max_lr": 0.02}, [0, *(2 * x for x in LOG), 2, 2, 2]),
        ("WarmupLR", {}, [0, *LOG, 1, 1, 1]),
        ("WarmupCosineLR", {"total_num_steps": 5, "cos_min_ratio": 0}, [0, *LOG, 0, 0, 0]),
        (
            "WarmupLR",
            {"warmup_max_lr": "auto", "warmup_type": "linear"},
            [0, 0, 0.25, 0.5, 0.75, 1, 1, 1],
        ),
        (
            "WarmupDecayLR",
            {"warmup_max_lr": 0.01, "total_num_steps": "auto"},
            [0, *LOG, 1, 0.75, 0.5],
        ),
        ("WarmupCosineLR", {"total_num_steps": 7, "cos_min_ratio": 0.2}, [0, *LOG, 0.8, 0.4, 0.2]),
    ],
)
def test_deepspeed_schedules(column, deepspeed, kind, params, shares):
    words = deepspeed(
        {
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
            "scheduler": {"type": kind, "params": {"warmup_num_steps": 4, **params}},
        }
    )
    assert column("learning_rate", *words) == pytest.approx([0.01 * share for share in shares])


@pytest.mark.parametrize(
    ("stage", "block", "powers"),
    [
        (1, {"initial_scale_power": 40}, [40, 40, 39, 38]),
        (0, {"initial_scale_power": 40}, [40, 40, 39, 38]),
        (0, {"initial_scale_power": 40, "hysteresis": 1}, [40, 39, 38, 37]),
        (1, {}, [16, 16]),
        (1, {"initial_scale_power": 2, "loss_scale_window": 2}, [2, 2, 3, 3, 4, 4]),
        (
            0,
            {"initial_scale_power": 2, "loss_scale_window": 2, "hysteresis": 1},
            [2, 2, 2, 3, 3, 4],
        ),
        (1, {"loss_scale": 8}, [3, 3]),
    ],
)
def test_deepspeed_loss_scales(column, deepspeed, stage, block, powers):
    config = {"fp16": {"enabled": True, **block}, "zero_optimization": {"stage": stage}}
    words = deepspeed(config, exit_interval=len(powers))
    assert column("loss_scale", *words) == [2**power for power in powers]
