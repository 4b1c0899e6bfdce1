"""Job files, TRL's names, and what a run leaves beside its checkpoints."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from support.runs import contents, latest, losses, resume, rows, tiny

JOB = """\
# A comment.
data_path: text.txt
num-layers: 2
hidden_size: 16
num_attention_heads: 2
seq_length: 32
micro_batch_size: 2
train_iters: 8
lr: 1e-3
split: [90, 10]
swiglu: yes
bf16: false
save: null
"""


@pytest.fixture
def write(megalith, text):
    def to_file(content, name="job.yaml"):
        (megalith.folder / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return name

    return to_file


def test_a_file_and_its_printed_form_train_as_the_flags_do(megalith, write):
    megalith(*tiny(lr="1e-3", split="90,10", swiglu=True, save="flags"))
    megalith("train", write(("\ufeff" + JOB).replace("\n", "\r\n")), "--save", "file")
    printed = megalith("train", "job.yaml", "--save", "no", "--print-config", "--yaml").stdout
    assert 'save: "no"\n' in printed and "# weight-decay: 0.01" in printed
    megalith("train", write(printed, "printed.yml"))
    flags, file, again = (
        contents(latest(megalith.folder / name)) for name in ("flags", "file", "no")
    )
    assert flags == file == again


def test_a_neox_job_becomes_a_job_file_of_the_same_run(megalith, write):
    neox = """{num_layers: 1, hidden_size: 16, num_attention_heads: 2, seq_length: 32, train_iters:
        4, data_path: text.txt, pos_emb: rotary}"""
    megalith("train", write(neox, "neox.yml"), "--metrics-file", "theirs")
    write(megalith("train", "neox.yml", "--print-config", "--yaml").stdout)
    megalith("train", "job.yaml", "--metrics-file", "ours")
    assert losses(megalith.folder / "ours") == losses(megalith.folder / "theirs")


def test_later_files_and_the_command_line_win(resolved, write):
    found = resolved(
        "train",
        write(JOB + "fp16: true\n"),
        write("lr: 0.5\nseed: 3\nswiglu: false", "more.yaml"),
        "--seed",
        4,
        "--train-samples",
        6,
        "--fp32",
    )
    assert (found["--lr"], found["--seed"], found["--train-samples"]) == ("0.5", "4", "6")
    assert not {"--fp16", "--train-iters", "--swiglu"} & found.keys()


def test_text_stays_text_in_other_commands(megalith, write, checkpoint):
    write("load: run\nprompt: no\nstop: ['a: b', '1_0']\nmax_new_tokens: 3\njson: true")
    assert megalith("generate", "job.yaml").stdout.count('"prompt_tokens":2,') == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("lora_rnak: 2", "job.yaml:14: lora_rnak is unknown; did you mean lora-rank?"),
        ("seed: many", "job.yaml:14: --seed takes a whole number"),
        ("seed: [1, 2]", "takes one value"),
        ("fp16: 1.5", "give it true or false"),
        ("num_layers: 3", "set twice"),
        ("learning_rate: 1e-4", "use --lr"),
        ("gradient_accumulation_steps: 4", "use --global-batch-size"),
        ("tensorboard_dir: /scratch/$USER", "expands no variables"),
        ("tensorboard_dir: None", "write null"),
        ("config: job.yaml", "cannot name another"),
    ],
)
def test_a_bad_line_is_named(megalith, write, line, words):
    assert words in megalith.error("train", write(JOB + line))


def test_a_file_that_either_could_read_must_be_named(megalith, write):
    message = megalith.error("train", write("data_path: text.txt\ntrain_iters: 1\nlr: 0.1"))
    assert "--config job.yaml or as --neox-config job.yaml" in message
    megalith("train", "--config", "job.yaml", "--no-save")
    megalith("train", write("data_path: text.txt\nbf16: true\ntrain_iters: 1"), "--dry-run")
    message = megalith.error("train", "--data-path", "text.txt", "job.yaml")
    assert "job.yaml would be read as a value of --data-path" in message


def test_a_tilde_is_the_home_folder(megalith, write):
    job = write("data-path: ~/text.txt\nmetrics-file: ~/metrics\nepochs: 1")
    printed = megalith(
        "train", job, "--save=~/out", "--print-config", env={"HOME": str(megalith.folder)}
    ).stdout
    assert all(f"{megalith.folder}/{name}" in printed for name in ("text.txt", "metrics", "out"))


def test_trls_flags_and_files_get_our_names(megalith, write):
    message = megalith.error(
        "train",
        "--learning_rate",
        "1e-4",
        "--num-train-epochs",
        1,
        "--warmup-ratio=0.1",
        "--output_dir",
        "out",
    )
    assert all(
        f"use --{ours}" in message for ours in ("lr", "epochs", "lr-warmup-fraction", "save")
    )
    trl = "lora_alpha: 16\nmodel_name_or_path: m\nbf16: true\ngradient_accumulation_steps: 2"
    assert "job.yaml:2: --model-name-or-path is Hugging" in megalith.error("train", write(trl))


def test_last_names_the_newest_checkpoint(megalith, checkpoint):
    run = checkpoint.parent
    assert (run / "last").readlink().name == "iter_0000004"
    shutil.copytree(run, megalith.folder / "copy")  # It follows the link.
    megalith("train", "--load", "run/last", "--save", "run", "--keep-last", 1)
    megalith(*resume("copy"), "--keep-last", 1)
    assert (
        contents(run / "last")
        == contents(megalith.folder / "copy/last")
        == contents(run / "iter_0000008")
    )
    megalith(*tiny(save="back", save_interval=4))
    megalith("train", "--load", "back/iter_0000004", "--save", "back", "--train-iters", 4)
    assert (megalith.folder / "back/last").readlink().name == "iter_0000004"


def test_the_curves_hold_every_step_once_across_a_resume(megalith, text):
    def points(name):
        svg = ElementTree.parse(megalith.folder / name / "curves.svg")
        return json.loads(svg.find("{*}metadata").text)

    long = {
        "train_iters": 1200,
        "num_layers": 1,
        "seq_length": 8,
        "eval_interval": 400,
        "eval_iters": 1,
        "save_interval": 500,
    }
    megalith(*tiny(**long, save="run", metrics_file="m"))
    whole = points("run")
    assert sum(count for _, count, _ in whole["loss"]) == 1200 and len(whole["loss"]) <= 512
    assert sum(count * mean for _, count, mean in whole["loss"]) == pytest.approx(
        sum(losses(megalith.folder / "m"))
    )
    assert [mean for *_, mean in whole["validation_loss"]] == [
        row["validation_loss"] for row in rows(megalith.folder / "m") if "loss" not in row
    ]
    megalith("train", "--load", "run/iter_0000500", "--save", "run")
    for name, found in points("run").items():
        assert found == [pytest.approx(point) for point in whole[name]]
