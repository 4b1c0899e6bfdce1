"""Retrofitting a model for Dynamic Memory Compression."""

import json
import re
import shutil

import pytest
from support.runs import (
    LLAMA,
    SENTENCES,
    contents,
    json_lines,
    kill_at_step,
    latest,
    resume,
    rows,
    steps,
    tiny,
)
from support.token_files import write_token_file

FIELDS = ("loss", "grad_norm", "cache_compression", "dmc_loss")
FLAGS = """train --load base --data-path text.txt --seq-length 32 --global-batch-size 4
    --micro-batch-size 1 --lr 5e-3 --adam-eps 1e-4 --dmc-init-val 1"""
JOB = FLAGS.split()
TENSOR = "--tensor-model-parallel-size 2"


@pytest.fixture(autouse=True)
def base(megalith, text):
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    megalith(*tiny(**shape, train_iters=60, lr=1e-2, save="base"), *LLAMA.split())


@pytest.mark.parametrize("data", ["text.txt", "examples.jsonl"])
def test_layouts_keep_one_curve(megalith, data):
    examples = [
        {"prompt": a[:9], "completion": b[: 3 + len(a) % 9]} for a in SENTENCES for b in SENTENCES
    ]
    (megalith.folder / "examples.jsonl").write_text(json_lines(examples * 4))

    def numbers(flags=""):
        job = [*JOB, "--data-path", data, "--dmc-retrofit", 3, "--train-iters", 6, "--no-save"]
        # At higher rates the sharp decisions magnify any rounding tenfold in each step.
        job += ["--lr", 3e-4, "--dmc-lr-multiplier", 4]
        megalith(*job, "--dmc-stage-iters", "2,2", "--metrics-file", "m", *flags.split())
        return [row[field] for row in steps(megalith.folder / "m") for field in FIELDS]

    alone = numbers()
    assert alone[-1] > 0.1
    for layout in (
        "--micro-batch-size 4 --recompute-granularity full",
        "--nproc-per-node 2 --zero-stage 1 --offload-optimizer",
        "--zero-stage 3 --offload-optimizer --offload-param",
        f"--nproc-per-node 2 {TENSOR} --sequence-parallel",
        f"--nproc-per-node 4 {TENSOR} --zero-stage 3 --recompute-granularity full",
    ):
        assert numbers(layout) == pytest.approx(alone, rel=1e-4), layout


def test_a_run_that_stops_in_any_stage_resumes_to_the_same_bits(megalith):
    job = [*JOB, "--dmc-retrofit", 2, "--train-iters", 66, "--bf16", "--nproc-per-node", 2]
    job += ["--zero-stage", 1, "--save-interval", 1, "--keep-last", 1, "--log-interval", 1]
    megalith(*job, "--save", "whole", "--metrics-file", "m")
    curve = steps(megalith.folder / "m")
    assert [row["dmc_stage"] for row in curve] == [1] * 2 + [2] * 48 + [3] * 16
    assert [curve[i]["dmc_target"] for i in (2, 26, 50)] == [1, 1.5, 2]
    assert [curve[i]["learning_rate"] for i in (0, 50, 58)] == pytest.approx([5e-3, 5e-3, 2.75e-3])

    job += ["--save", "run"]
    megalith(*job, "--exit-interval", 1)
    job += ["--load", "run"]
    megalith(*job, "--exit-interval", 2)
    for step in (9, 53):
        kill_at_step(megalith, job, step)
    megalith(*job)
    assert contents(latest(megalith.folder / "run")) == contents(latest(megalith.folder / "whole"))

    assert "--train-iters too" in megalith.error(*resume(), "--epochs", 2, "--global-batch-size", 8)
    assert "keeps its length" in megalith.error(*resume(), "--dmc-stage-iters", "9,40")
    megalith(*resume(), "--train-iters", 200, "--exit-interval", 67, "--metrics-file", "n")
    assert steps(megalith.folder / "n")[0]["dmc_stage"] == 3


def test_the_log_has_the_compression_that_generation_gets(megalith, text):
    write_token_file(megalith.folder / "held", [list(text.read_bytes()[:1025])])
    job = [word.replace("--data-path", "--train-data-path") for word in JOB]
    job += ["--valid-data-path", "held", "--dmc-retrofit", 2, "--train-iters", 200]
    log = megalith(*job, "--save", "out", "--metrics-file", "m").stderr
    assert "short of the target" not in log and log.count("DMC's stage") == 3
    validation = rows(megalith.folder / "m")[-1]
    cached = megalith.json("eval", "--load", "out", "--data-path", "held", "--seq-length", 32)
    assert cached["cache_compression"] > 1.8
    assert validation["validation_loss"] == pytest.approx(cached["loss"], abs=1e-5)
    assert validation["validation_cache_compression"] == pytest.approx(cached["cache_compression"])

    assert f"compressed {cached['cache_compression']:.2f} times on the validation data" in log
    assert "trained for DMC" in megalith.json("inspect", "out")["architecture"]

    tuning = ["--load", "out", "--lora-rank", 2, "--data-kind", "documents", "--train-iters", 5]
    tuning += ["--train-data-path", "text.txt", "--valid-data-path", "held", "--seq-length", 32]
    megalith("train", *tuning, "--save", "adapter", "--metrics-file", "m")
    tuned = megalith.json("eval", "--load", "adapter", "--data-path", "held", "--seq-length", 32)
    assert tuned["loss"] != cached["loss"] and tuned["cache_compression"] > 1.8
    assert rows(megalith.folder / "m")[-1]["validation_loss"] == pytest.approx(
        tuned["loss"], abs=1e-5
    )

    megalith("convert", "--load", "out", "--save", "copy", "--to", "megatron")
    shutil.copy(megalith.folder / "copy/release/mp_rank_00/model_optim_rng.pt", megalith.folder)
    prompt = [
        "--prompt",
        "A heron w",
        "--temperature",
        0,
        "--max-new-tokens",
        20,
        "--tokenizer-type",
        "bytes",
    ]
    ours, lone = (
        megalith.json("generate", "--load", name, *prompt) for name in ("out", "model_optim_rng.pt")
    )
    assert ours["text"] == lone["text"] and len(ours["tokens"]) == 20
    assert ours["cache_compression"] == lone["cache_compression"] > 1.5


def test_nvidias_stages_run_one_by_one(megalith):
    def stage(load, save, *flags):
        log = megalith(
            *JOB[:-2],
            "--load",
            load,
            "--finetune",
            "--save",
            save,
            "--train-iters",
            4,
            "--metrics-file",
            "m",
            *flags,
        ).stderr
        return log, [row.get("dmc_target") for row in steps(megalith.folder / "m")]

    stage("base", "one", "--dmc-is-stage-one", "--dmc-window-size", 5)
    assert stage("one", "plain", "--no-dmc")[1] == [None] * 4
    log, targets = stage("one", "two")
    assert targets == [1, 1.75, 2.5, 3.25] and "short of the target of 4" in log
    assert stage("two", "three", "--dmc-finetune", "--dmc-cr", 3)[1] == [3] * 4
    stored = json.loads((latest(megalith.folder / "three") / "dmc.json").read_text())
    assert stored == {"dmc_cr": "3", "dmc_init_val": "5", "dmc_temp": "0.1", "dmc_window_size": "5"}
    assert "treats it as a plain model" in stage("three", "flat")[0]
    assert "merge at random" in stage("base", "hasty", "--dmc-cr", 2)[0]
    megalith(*JOB, "--dmc-is-stage-one", "--exit-interval", 1, "--save", "part")
    assert "merge at random" in stage("part", "early", "--dmc-cr", 2)[0]
    log = megalith(*JOB, "--load", "one", "--dmc-cr", 2, "--train-iters", 6, "--no-save").stderr
    assert "stage 2 of 3, until step 6" in log
    assert "would undo that" in megalith.error(*JOB, "--load", "three", "--dmc-retrofit", 4)


def test_what_dmc_cannot_take_is_refused(megalith):
    for flags, message in [
        ("--nproc-per-node 2 --pipeline-model-parallel-size 2", "with --pipeline-model"),
        ("--nproc-per-node 2 --context-parallel-size 2", "with --context-parallel-size"),
        ("--lora-rank 4", "leave --lora-rank out"),
        ("--train-iters 2", "has three stages"),
        ("--dmc-finetune", "keep one"),
        ("--dmc-stage-iters 500,500", "leaves none"),
        ("--dmc-stage-iters 500", "not two numbers"),
        ("--lr-decay-iters 5", "would upset"),
        ("--keep-best", "does not compress yet"),
    ]:
        assert message in megalith.error(*JOB, "--dmc-retrofit", 2, *flags.split())
    in_place = megalith.error(*JOB, "--dmc-retrofit", 2, "--save", "base")
    assert "a new stage of DMC" in in_place and "another folder" in in_place
    assert "sliding-window" in megalith.error(*tiny(dmc_retrofit=2, window_size="7,0"))
    found = megalith.json("plan", *JOB[1:], "--dmc-retrofit", 2, "--world-size", 4, "--gpu", "H100")
    assert {(each["tensor_parallel"], each["pipeline_parallel"]) for each in found["layouts"]} == {
        (1, 1),
        (2, 1),
    }


def test_without_validation_the_last_figure_leaves_out_the_rise(megalith):
    flags = "--dmc-retrofit 2 --train-iters 30 --dmc-stage-iters 1,28 --eval-iters 0 --no-save"
    log = megalith(*JOB, *flags.split(), "--metrics-file", "m").stderr
    low, high = sorted(row["cache_compression"] for row in steps(megalith.folder / "m")[-2:])
    said = float(re.search(r"compressed (\S+) times in the last steps", log)[1])
    assert 1.1 < low - 0.005 <= said <= high + 0.005


def test_the_default_rate_warms_up(megalith):
    job = "train --load base --data-path text.txt --dmc-retrofit 2 --exit-interval 1 --no-save"
    megalith(*job.split(), "--metrics-file", "m")
    first, step = rows(megalith.folder / "m")
    assert first["iteration"] == 0 and step["learning_rate"] == 0


@pytest.mark.parametrize(("rows", "share"), [(16, 0.25), (512, 1)])
def test_the_default_rate_falls_with_a_small_batch(megalith, rows, share):
    job = f"""train --load base --data-path text.txt --dmc-retrofit 2 --train-iters 3 --no-save
        --seq-length 32 --global-batch-size {rows} --exit-interval 1 --metrics-file m"""
    megalith(*job.split())
    (step,) = steps(megalith.folder / "m")
    assert step["learning_rate"] == pytest.approx(share * 3e-5 * 4096 / 32)
