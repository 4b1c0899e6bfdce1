"""One loss curve, whatever the layout. MEGALITH_FULL=1 runs the whole matrix."""

import itertools
import os
import random

import pytest
from support.runs import TEXT, contents, json_lines, latest, resume, rows, steps, tiny

FAMILIES = {
    "gpt2": {},
    "neox": {
        "position_embedding_type": "rope",
        "rotary_percent": 0.5,
        "parallel_residual": True,
        "untie_embeddings_and_output_weights": True,
    },
    "llama": {
        "position_embedding_type": "rope",
        "normalization": "RMSNorm",
        "swiglu": True,
        "disable_bias_linear": True,
        "num_query_groups": 4,
        "qk_layernorm": True,
        "kv_channels": 8,
    },
}
# An odd vocabulary, and layers that no number of stages divides.
RUN = {
    "vocab_size": 301,
    "num_layers": 5,
    "hidden_size": 32,
    "ffn_hidden_size": 44,
    "num_attention_heads": 8,
    "seq_length": 16,
    "global_batch_size": 12,
    "train_iters": 20,
    "lr": 0.003,
    "init_method_std": 0.1,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "split": "90,10,0",
    "eval_interval": 10,
}
AXES = {
    "family": list(FAMILIES),
    "data": [1, 2, 3],
    "tensor": [1, 2, 4],
    "pipeline": [1, 2, 3, "interleaved"],
    "zero": [0, 1, 2, 3],
    "sequence": [False, True],
    "overlap": [False, True],
    "offload": [None, "optimizer", "param", "both"],
    "recompute": [False, True],
}
CUBE = {"data": 2, "tensor": 2, "pipeline": 2}


def stages(layout):
    return 2 if layout.get("pipeline") == "interleaved" else layout.get("pipeline", 1)


def ranks(layout):
    return layout.get("data", 1) * layout.get("tensor", 1) * stages(layout)


def flags(layout):
    switches = {
        "sequence_parallel": layout.get("sequence"),
        "tp_comm_overlap": layout.get("overlap"),
        "offload_optimizer": layout.get("offload") in ("optimizer", "both"),
        "offload_param": layout.get("offload") in ("param", "both"),
        "checkpoint_activations": layout.get("recompute"),
    }
    words = ["--" + name.replace("_", "-") for name, on in switches.items() if on]
    if layout.get("pipeline") == "interleaved":
        words += ["--num-layers-per-virtual-pipeline-stage", 2]
    return [
        *words,
        *("--nproc-per-node", ranks(layout), "--zero-stage", layout.get("zero", 0)),
        *("--tensor-model-parallel-size", layout.get("tensor", 1)),
        *("--pipeline-model-parallel-size", stages(layout)),
    ]


def name(layout):
    return "-".join(key + ("" if v is True else str(v)) for key, v in layout.items() if v)


def makes_sense(layout):
    return (
        ranks(layout) <= 8
        and (layout["tensor"] > 1 or not (layout["sequence"] or layout["overlap"]))
        and (layout["zero"] == 3 or layout["offload"] in (None, "optimizer"))
    )


def pairwise(layouts):
    """Few layouts, among which any two settings that can meet do."""
    pairs = [frozenset(itertools.combinations(layout.items(), 2)) for layout in layouts]
    missing, chosen = set().union(*pairs), []
    while missing:
        best = max(range(len(layouts)), key=lambda i: len(pairs[i] & missing))
        chosen.append(layouts[best])
        missing -= pairs[best]
    return chosen


def matrix():
    every = (dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values()))
    layouts = [layout for layout in every if makes_sense(layout)]
    if os.environ.get("MEGALITH_FULL"):
        # The family and recomputation are drawn by lot, and not multiplied in.
        draw = random.Random(0)
        return [
            {**layout, **{axis: draw.choice(AXES[axis]) for axis in ("family", "recompute")}}
            for layout in layouts
            if layout["family"] == "gpt2" and not layout["recompute"]
        ]
    return [*pairwise(layouts), *({"family": family, **CUBE} for family in FAMILIES)]


def command(family="gpt2", **changes):
    return tiny(**{**RUN, **FAMILIES[family], **changes})


def curve(path):
    """A skipped step has no norm."""
    fields = ("loss", "grad_norm", "validation_loss")
    return [row[field] or -1 for row in rows(path) for field in fields if field in row]


@pytest.fixture(scope="module")
def one_process_curves():
    return {}


@pytest.fixture
def alone(megalith, text, one_process_curves):
    def curve_of(*words):
        if words not in one_process_curves:
            megalith(*words, "--metrics-file", "alone")
            one_process_curves[words] = curve(text.parent / "alone")
        return one_process_curves[words]

    return curve_of


@pytest.mark.parametrize("layout", matrix(), ids=name)
def test_layout_matches_one_process_and_its_plan(megalith, text, alone, layout):
    words = command(layout["family"])
    result = megalith.json(*words, *flags(layout), "--metrics-file", "spread")
    expected = alone(*words)
    assert len(expected) == 42
    assert curve(text.parent / "spread") == pytest.approx(expected, rel=1e-4)
    plan = megalith.json("plan", *words[1:], *flags(layout), "--device", "cpu")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]


SIXTEEN_BIT = [
    {"family": "gpt2", **CUBE, "sequence": True, "overlap": True, "zero": 1},
    {"family": "llama", "data": 3, "zero": 3, "offload": "both", "recompute": True},
    {"family": "neox", "data": 2, "pipeline": "interleaved", "zero": 2, "offload": "optimizer"},
    {"family": "llama", "data": 2, "tensor": 2, "zero": 3, "offload": "param"},
]


@pytest.mark.parametrize("layout", SIXTEEN_BIT, ids=name)
@pytest.mark.parametrize("precision", [["--bf16"], ["--fp16", "--initial-loss-scale", 1024]])
def test_sixteen_bit_layout_matches_one_process(megalith, text, alone, layout, precision):
    # At a higher rate the run is chaotic, and whether it passes turns on the order of a sum.
    words = [*command(layout["family"], lr=0.001), *precision]
    megalith(*words, *flags(layout), "--metrics-file", "spread")
    assert curve(text.parent / "spread") == pytest.approx(alone(*words), rel=2e-2)


@pytest.mark.parametrize("layout", SIXTEEN_BIT, ids=name)
def test_an_overflow_skips_the_step_on_every_rank(megalith, text, alone, layout):
    words = command(layout["family"], fp16=True, train_iters=4, exit_interval=3)
    megalith(*words, *flags(layout), "--metrics-file", "spread")
    assert all(row["skipped"] for row in steps(text.parent / "spread"))
    assert curve(text.parent / "spread") == pytest.approx(alone(*words), rel=2e-2)


ADAPTED = [
    {"family": "gpt2", **CUBE, "sequence": True, "overlap": True, "zero": 1},
    {"family": "llama", "data": 3, "zero": 3, "offload": "both", "recompute": True},
    {"family": "neox", "data": 2, "pipeline": "interleaved", "zero": 2, "offload": "optimizer"},
    {"family": "llama", "data": 2, "tensor": 2, "zero": 3, "overlap": True},
    {"family": "llama", "tensor": 4, "sequence": True, "fused": True},
    {"family": "gpt2", **CUBE, "sequence": True, "overlap": True, "zero": 1, "rows": True},
    {"family": "llama", "data": 2, "pipeline": 2, "zero": 3, "offload": "both", "rows": True},
    {"family": "neox", "data": 2, "tensor": 4, "zero": 3, "rows": True},
]


@pytest.mark.parametrize("layout", ADAPTED, ids=name)
def test_adapters_match_one_process_and_resume(megalith, text, layout):
    megalith(*command(layout["family"], ffn_hidden_size=64, train_iters=1, save="base"))
    words = ["--load", "base", "--data-path", text, "--split", "90,10,0", "--seq-length", 16]
    words += ["--global-batch-size", 12, "--train-iters", 8, "--lr", 0.01, "--lora-rank", 3]
    words += ["--fp32", "--lora-dropout", 0.2, "--lora-target-modules", "all-linear"]
    words += ["qkv_proj"] * layout.get("fused", False)
    # In each tensor rank's part of the vocabulary, and across the borders between those.
    words += ["--lora-trainable-tokens", 32, 75, 76, 101, 149, 150, 151, 300] * layout.get(
        "rows", 0
    )
    megalith("train", *words, "--metrics-file", "alone")
    spread = [*words, *flags(layout)]
    result = megalith.json("train", *spread, "--metrics-file", "spread", "--save", "whole")
    assert curve(text.parent / "spread") == pytest.approx(curve(text.parent / "alone"), rel=1e-4)
    plan = megalith.json("plan", *spread, "--save", "whole")
    assert result["peak_bytes"] == [rank["peak_bytes"] for rank in plan["ranks"]]

    megalith("train", *spread, "--save", "run", "--exit-interval", 5)
    megalith(*resume(), *flags(layout))
    assert contents(latest(text.parent / "run")) == contents(latest(text.parent / "whole"))


@pytest.mark.parametrize("layout", ADAPTED[:4:3], ids=name)
def test_stacked_adapters_on_masked_examples_match_one_process(megalith, text, layout):
    """Rank 64 leaves no gaps between the As, and most tokens are kept from the head."""
    megalith(*command(layout["family"], ffn_hidden_size=64, train_iters=1, save="base"))
    lot = random.Random(1)
    examples = []
    for _ in range(300):
        ids = lot.choices(range(100), k=lot.randint(4, 16))
        counted = lot.choice([1, 1, 1, 3])
        examples.append(
            {"input_ids": ids, "labels": [-100] * (len(ids) - counted) + ids[-counted:]}
        )
    (text.parent / "a.jsonl").write_text(json_lines(examples))
    words = ["--load", "base", "--data-path", "a.jsonl", "--split", "90,10,0", "--seq-length", 16]
    words += ["--global-batch-size", 32, "--train-iters", 4, "--lr", 0.01, "--lora-rank", 64]
    words += ["--fp32", "--adam-eps", 1e-4]  # Or AdamW makes whole steps of rounding errors.
    # In micro-batches of one row, the head scores every token.
    megalith("train", *words, "--micro-batch-size", 1, "--metrics-file", "alone")
    megalith("train", *words, "--micro-batch-size", 8, *flags(layout), "--metrics-file", "spread")
    assert curve(text.parent / "spread") == pytest.approx(curve(text.parent / "alone"), rel=1e-5)


def test_a_batch_ramp_and_chosen_stage_sizes(megalith, text, alone):
    words = command(train_iters=None, train_samples=200, rampup_batch_size=[4, 4, 100])
    ends = ["--decoder-first-pipeline-num-layers", 0, "--decoder-last-pipeline-num-layers", 1]
    for i, extra in enumerate(
        [flags({"data": 2, "pipeline": "interleaved"}), [*flags({"pipeline": 3}), *ends]]
    ):
        megalith(*words, *extra, "--metrics-file", i)
        assert curve(text.parent / str(i)) == pytest.approx(alone(*words), rel=1e-4)


def test_the_padding_row_gets_no_gradient_on_the_rank_that_has_it(megalith, text, alone):
    megalith(*command("llama", save="start", train_iters=1))
    folder = latest(text.parent / "start")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("{", f'{{"pad_token_id": {ord("e")},', 1))
    words = ["train", "--load", folder, "--finetune", "--data-path", text, "--train-iters", 3]
    words += ["--micro-batch-size", 4, "--lr", 0.01]
    megalith(*words, *flags({"tensor": 4}), "--metrics-file", "spread")
    assert curve(text.parent / "spread") == pytest.approx(alone(*words), rel=1e-4)


JOURNEY = [
    {**CUBE, "sequence": True, "zero": 1},
    {"data": 3, "zero": 3, "offload": "both"},
    {},
    {"tensor": 4, "pipeline": "interleaved", "overlap": True},
    {"data": 4, "zero": 2},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_moves_from_layout_to_layout(megalith, text, alone, family):
    words = command(family)
    for i, layout in enumerate(JOURNEY):
        start = resume() if i else [*words, "--save", "run"]
        megalith(*start, *flags(layout), "--exit-interval", 4, "--metrics-file", "moved")
    assert curve(text.parent / "moved") == pytest.approx(alone(*words), rel=1e-4)


@pytest.mark.parametrize("layout", SIXTEEN_BIT, ids=name)
@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_resume_under_the_same_layout_is_bit_exact(megalith, text, layout, precision):
    words = [*command(layout["family"], train_iters=6), precision, *flags(layout)]
    megalith(*words, "--save", "whole")
    megalith(*words, "--save", "run", "--exit-interval", 3)
    megalith(*resume(), *flags(layout))
    assert contents(latest(text.parent / "run")) == contents(latest(text.parent / "whole"))


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--tensor-model-parallel-size", 3], "works is --tensor-model-parallel-size 4 "),
        (["--pipeline-model-parallel-size", 8], "--pipeline-model-parallel-size 4"),
        (["--pipeline-model-parallel-size", 3], "start 6 "),
        (["--offload-param", "--zero-stage", 2], "use --zero-stage 3"),
        (["--global-batch-size", 6], "such as 8"),
        (["--micro-batch-size", 2], "use a divisor of 3"),
        (
            ["--tensor-model-parallel-size", 2, "--sequence-parallel", "--seq-length", 15],
            "--seq-length 14",
        ),
        (
            ["--pipeline-model-parallel-size", 4, "--decoder-last-pipeline-num-layers", 3],
            "at least 3",
        ),
    ],
)
def test_nonsense_is_refused_once_with_the_nearest_sense(megalith, text, words, advice):
    message = megalith.error(
        *command(save="run", micro_batch_size=1), "--nproc-per-node", 4, *words
    )
    assert "[bad-parallel-config]" in message
    assert advice in message
    assert not (text.parent / "run").exists()


def test_a_bad_sample_on_one_rank_stops_all_and_saves(megalith, text):
    (text.parent / "long.txt").write_text(TEXT + "\u00e9" + TEXT)
    megalith(
        "preprocess", "--input", "long.txt", "--output-prefix", "d", "--tokenizer-type", "bytes"
    )
    words = command(data_path="d_text_document", vocab_size=128, split="1,0,0", train_iters=200)
    message = megalith.error(*words, *flags({"data": 3, "zero": 3}), "--save", "run", status=1)
    assert "The last good checkpoint is run/iter_" in message
    megalith("eval", "--load", "run", "--mock-data", "--eval-iters", 1)
