"""Megatron's flags, DeepSpeed's JSON and GPT-NeoX's YAML, in files written here."""

import base64
import json
import math
import subprocess
from pathlib import Path

import pytest
from support.runs import contents, latest, resume, steps, tiny

NEOX = """# A comment before the brace.
{
  "num-layers": 2, "hidden_size": 16, "num_attention_heads": 2,  # Dashes and underscores.
  "seq_length": 32, "max_position_embeddings": 32, "pos_emb": "rotary", "no_weight_tying": True,
  "optimizer": {"type": "Adam", "params": {"lr": 1.e-2, "betas": [0.9, 0.95], "eps": 1e-8,}},
  "train_micro_batch_size_per_gpu": 2, "train_iters": 10, "data_path": "text.txt",
  %s
}
"""


@pytest.fixture
def neox(text):
    def write(extra="", name="a.yml"):
        (text.parent / name).write_text(NEOX % extra)
        return ["train", name]

    return write


@pytest.fixture
def deepspeed(text):
    def write(config, **changes):
        (text.parent / "ds.json").write_text(config if type(config) is str else json.dumps(config))
        return [*tiny(**changes), "--deepspeed_config", "ds.json"]

    return write


@pytest.fixture
def resolved(megalith):
    def values(*words):
        config = megalith.json(*words, "--print-config")
        return {flag: " ".join(row["values"]) for flag, row in config.items()}

    return values


@pytest.fixture
def column(megalith):
    def of_a_run(field, *words):
        megalith(*words, "--metrics-file", "m")
        return [row[field] for row in steps(megalith.folder / "m")]

    return of_a_run


def test_the_reference_page_is_current(megalith):
    printed = subprocess.check_output(Path(megalith.program).with_name("print_reference"))
    assert printed == (Path(__file__).parents[2] / "docs/reference.md").read_bytes()


def test_megatron_flags_are_honoured_listed_or_refused_by_name(megalith, text):
    idle = ["--use-mcore-models", "--transformer-impl", "local", "--profile-ranks", 0, 1]
    log = megalith(*tiny(), *idle, "--num-experts", 1, "--optimizer", "adam").stderr
    assert "no effect here: --transformer-impl, --use-mcore-models, --profile-ranks\n" in log
    assert "mixture of experts" in megalith.error(*tiny(num_experts=8))
    assert "mixture of experts" in megalith.error(*tiny(moe_router_topk=2))
    assert "use --micro-batch-size" in megalith.error(*tiny(batch_size=2))
    assert "did you mean --overlap-grad-reduce?" in megalith.error(*tiny(overlap_grad_reduse=True))


def test_what_scripts_leave_on_the_line(megalith, resolved, text):
    config = resolved(*tiny(train_iters="1_000"), "--num_gpus", 2)
    assert config["--global-batch-size"] == "4"
    megalith(*tiny(split="'9,1,0'"))
    assert "leave that word out" in megalith.error("train", "pretrain_gpt.py", *tiny()[1:])
    assert "--deepspeed_config ds.json" in megalith.error(*tiny(), "--deepspeed", "ds.json")
    assert "run" in megalith.error(*tiny(load="run", save="run", exit_on_missing_checkpoint=True))


def test_a_listed_layout_keeps_the_batch_of_the_config(megalith, neox):
    extra = '"model_parallel_size": 2, "gradient_accumulation_steps": 3'
    job = ["plan", *neox(extra)[1:], "--vocab-size", 99, "--world-size", 4]
    layouts = megalith.json(*job, "--device-memory", "3GiB")["layouts"]
    assert len(layouts) > 2
    for layout in layouts:
        plan = megalith.json(*job, *layout["flags"].split())
        assert plan["global_batch_size"] == 12
        assert plan["data_parallel"] == layout["data_parallel"]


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
        (megalith.folder / "d.jsonl").write_text(
            "".join(json.dumps({"text": t}) + "\n" for t in texts)
        )
        return megalith.json("eval", "--load", checkpoint, "--data-path", "d.jsonl", *flags)

    alone = sum(evaluate([document], "--seq-length", 15)["loss"] for document in documents) / 4
    apart = evaluate(documents, "--reset-position-ids", "--reset-attention-mask", "--eod-mask-loss")
    assert (apart["tokens"], apart["loss"]) == (60, pytest.approx(alone, rel=1e-6))
    for flag in ("--reset-position-ids", "--reset-attention-mask"):
        assert evaluate(documents, flag, "--eod-mask-loss")["loss"] != pytest.approx(
            alone, rel=1e-6
        )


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
    assert "must agree" in megalith.error(*words, "--bf16")


def test_print_config_says_where_each_value_is_from(megalith, deepspeed, checkpoint):
    words = deepspeed('{\n"zero_optimization": {"stage": 1}}', lr=0.1)
    lines = {
        " ".join(line.split()) for line in megalith(*words, "--print-config").stdout.splitlines()
    }
    assert {
        "--zero-stage 1 # ds.json:2: zero_optimization.stage",
        "--clip-grad 0 # DeepSpeed's default",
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
        ({"sparse_attention": {"mode": "fixed"}}, "sparse attention"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning.enabled is true"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme"),
        (
            {"zero_optimization": {"stage": 4}},
            "zero_optimization.stage: --zero-stage 4 is too large",
        ),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"train_batch_size": 5}, "--global-batch-size is from ds.json:1: train_batch_size"),
        ('{"train_batch_size": $BATCH}', "got '$BATCH'"),
        ('{"fp16": {},\n"fp16": {}}', "ds.json:2: fp16 is set twice"),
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
        (0, {"initial_scale_power": 40}, [40, 39, 38, 37]),
        (1, {}, [32, 31, 30, 29]),
        (1, {"initial_scale_power": 2, "loss_scale_window": 2}, [2, 2, 3, 3, 4, 4]),
        (0, {"initial_scale_power": 2, "loss_scale_window": 2}, [2, 2, 2, 3, 3, 4]),
        (1, {"loss_scale": 8}, [3, 3]),
    ],
)
def test_deepspeed_loss_scales(column, deepspeed, stage, block, powers):
    config = {"fp16": {"enabled": True, **block}, "zero_optimization": {"stage": stage}}
    words = deepspeed(config, train_iters=len(powers))
    assert column("loss_scale", *words) == [2**power for power in powers]


def test_neox_schedules(column, neox):
    words = neox('"lr_decay_style": "cosine", "lr_decay_iters": 8, "warmup": 0.25, "min_lr": 0.001')
    wave = [(1 + math.cos(math.pi * (n - 2) / 6)) / 2 for n in range(3, 10)]
    assert column("learning_rate", *words) == pytest.approx(
        [0.005, 0.005, 0.01, *(0.001 + 0.009 * w for w in wave)]
    )
    wave = [(1 + math.cos(math.pi * (min(n, 6) - 2) / 8)) / 2 for n in range(3, 10)]
    old = column("learning_rate", *words, "--lr-formula", "neox-2.0")
    assert old == pytest.approx([0, 0.005, 0.01, *(0.01 * w for w in wave)])


def test_a_neox_run_resumes_from_its_files_or_without_them(megalith, neox):
    words = neox('"checkpoint_factor": 4, "extra_save_iters": [0, 1], "load": "run", "save": "run"')
    megalith(*words, "--load", "whole", "--save", "whole")
    assert sorted(path.name[-2:] for path in megalith.folder.glob("whole/iter_*")) == [
        "00",
        "01",
        "04",
        "08",
        "10",
    ]
    megalith(*words, "--exit-interval", 3)
    assert "differs" not in megalith(*words, "--exit-interval", 6).stderr
    megalith(*resume())
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))


def test_neox_defaults_and_formulae(resolved, neox):
    extra = '"activation": "swiglu", "intermediate_size": 1000, "mlp_multiple_of": 64, '
    extra += '"norm": "rmsnorm", '
    config = resolved(
        *neox(extra + '"num_gpus": 2, "gradient_accumulation_steps": 3, "use_bias_in_mlp": false')
    )
    expected = {"--ffn-hidden-size": "384", "--norm-epsilon": "1e-8", "--global-batch-size": "12"}
    expected |= {
        "--weight-decay": "0.1",
        "--hidden-dropout": "0",
        "--clip-grad": "1",
        "--sample-order": "neox",
    }
    assert expected.items() <= config.items()
    assert {"--disable-bias-linear", "--add-attention-bias"} <= config.keys()
    old = resolved(*neox('"mlp_type": "llama"'), "--hidden-size", 4096, "--num-attention-heads", 32)
    assert old["--ffn-hidden-size"] == "11008"
    assert {"--swiglu", "--disable-bias-linear", "--add-attention-bias"} <= old.keys()
    assert "--no-bias-gelu-fusion" in resolved(*neox())
    assert "--openai-gelu" in resolved(*neox('"bias_gelu_fusion": true'))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('"num-layer": 3', "a.yml:7: num_layer is unknown; did you mean num_layers?"),
        ('"attention_config": [[["global", "local"], 1]]', "sparse attention"),
        ('"norm": "scalenorm"', "norm is scalenorm"),
        ('"init_method": "orthogonal"', "a.yml:7: init_method"),
        ('"precision": "bfloat16", "fp16": {"enabled": true}', "keep one"),
        ('"gpt_j_residual": "maybe"', "true or false"),
        ('"model_parallel_size": 3', "--tensor-model-parallel-size is from a.yml:7"),
        ('"x": &a [1, 1], "y": &y [*y]', "which no config has"),
    ],
)
def test_a_bad_yaml_is_named(megalith, neox, extra, message):
    assert message in megalith.error(*neox(extra))


def test_two_files_may_not_share_a_key(megalith, neox):
    (megalith.folder / "b.yml").write_text('{"train-iters": 3}')
    assert "a.yml:6 and b.yml:1 both set train_iters" in megalith.error(*neox(), "b.yml")
