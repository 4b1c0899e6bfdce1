"""Config files as their projects publish them."""

import json
import shutil

import pytest
from support.runs import TEXT, json_lines, latest, losses, steps, tiny

# The files, the vocabulary, and the parameters of the model as published. Those of the two models
# that were never published are a sum over the shapes.
NEOX = [
    (["pythia_70M.yml"], 50304, 70_426_624),
    (["pythia-160m.yml"], 50304, 162_322_944),
    (["20B.yml"], 50432, 20_554_567_680),
    # That file leaves the MLP's biases on, which Meta's weights do not have.
    (["llama2_7B.yml", "llama_train_config.yml"], 32000, 6_738_415_616 + 32 * (2 * 11008 + 4096)),
    (["19M.yml", "local_setup.yml"], 50304, 2 * 50304 * 512 + 6 * (12 * 512 + 13) * 512 + 2 * 512),
    (
        ["bf16_125M.yml", "local_setup.yml"],
        50304,
        2 * 50304 * 768 + 12 * (12 * 768 + 13) * 768 + 2 * 768,
    ),
    (["bf16_125M_v2.0.yml"], 50304, 2 * 50304 * 768 + 12 * (12 * 768 + 13) * 768 + 2 * 768),
]
DEEPSPEED = {
    "zero1_bf16_megatron.json": (1, 16),
    "zero1_fp16.json": (1, 8),
    "zero2_cpu_offload_legacy.json": (2, 8),
    "zero2_fp16_auto.json": (2, 64),
    "zero2_fp16_gas3.json": (2, 24),
    "zero3_bf16_warmuplr.json": (3, 8),
    "zero3_offload_auto.json": (3, 64),
}
SMALL = ["--num-layers", 4, "--hidden-size", 32, "--num-attention-heads", 4, "--seq-length", 32]


def learns(path):
    first, *_, last = losses(path)
    return last < first - 0.05


@pytest.mark.parametrize(("files", "vocabulary", "parameters"), NEOX, ids=[x[0][0] for x in NEOX])
def test_neox_plans_and_trains_when_shrunk(
    megalith, text, real_data, files, vocabulary, parameters
):
    words = ["-d", real_data / "configs/neox", *files]
    plan = megalith.json("plan", *words, "--vocab-size", vocabulary)
    assert plan["parameters"] == parameters
    words += [*SMALL, "--ffn-hidden-size", 64, "--data-path", text, "--tokenizer-type", "bytes"]
    words += ["--train-iters", 12, "--lr-decay-iters", 12, "--lr", 0.01, "--eval-iters", 0]
    words += ["--micro-batch-size", 2, "--global-batch-size", 4, "--metrics-file", "m"]
    megalith("train", *words, "--nproc-per-node", len(plan["ranks"]))
    assert learns(text.parent / "m")


@pytest.mark.parametrize(
    ("name", "cause"), [("125M-dmoe.yml", "moe_num_experts"), ("mamba-130M.yml", "Mamba")]
)
def test_what_is_not_a_dense_transformer_is_refused(megalith, real_data, name, cause):
    assert cause in megalith.error("plan", real_data / "configs/neox" / name, "--vocab-size", 50304)


@pytest.mark.parametrize("name", DEEPSPEED)
def test_deepspeed_plans_and_trains(megalith, text, real_data, name):
    words = tiny(micro_batch_size=None, train_iters=30, lr=0.01, lr_warmup_iters=2)
    words += ["--deepspeed_config", real_data / "configs/deepspeed" / name]
    plan = megalith.json("plan", *words[1:], "--vocab-size", 257)
    assert (plan["zero_stage"], plan["global_batch_size"]) == DEEPSPEED[name]
    assert plan["parameters"] == (257 + 32) * 16 + 2 * (12 * 16 + 13) * 16 + 2 * 16
    megalith(*words, "--nproc-per-node", 2, "--micro-batch-size", 2, "--metrics-file", "m")
    assert learns(text.parent / "m")


def prepare(megalith, folder, prefix):
    """GPT-2's two files, for a vocabulary of bytes, and a data set made with them."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in [*plain, *range(256, 512 - len(plain))]]
    folder.mkdir(exist_ok=True)
    vocabulary = {token: i for i, token in enumerate([*letters, "he", "<|endoftext|>"])}
    (folder / "gpt2-vocab.json").write_text(json.dumps(vocabulary))
    (folder / "gpt2-merges.txt").write_text("#version: 0.2\nh e\n")
    (folder / "in.jsonl").write_text(json_lines({"text": line} for line in TEXT.splitlines()))
    (folder / prefix).parent.mkdir(exist_ok=True)
    tokenizer = ["--vocab-file", folder / "gpt2-vocab.json"]
    tokenizer += ["--merge-file", folder / "gpt2-merges.txt"]
    files = ["--input", folder / "in.jsonl", "--output-prefix", folder / prefix]
    megalith("preprocess", *files, "--append-eod", *tokenizer)
    return tokenizer


def test_the_megatron_deepspeed_job(megalith):
    folder = megalith.folder
    tokenizer = prepare(megalith, folder, "P")
    config = {
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 4,
        "steps_per_print": 1,
        "zero_optimization": {"stage": 1},
        "fp16": {"enabled": True, "initial_scale_power": 12},
    }
    (folder / "ds_config.json").write_text(json.dumps(config))
    line = """train --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --num-layers 2
        --hidden-size 64 --num-attention-heads 16 --seq-length 16 --loss-scale 12
        --max-position-embeddings 16 --micro-batch-size 4 --global-batch-size 32 --train-iters 20
        --lr 6.0e-5 --min-lr 6.0e-6 --lr-decay-style cosine --log-interval 1 --eval-iters 40
        --eval-interval 1000 --data-path P_text_document --save-interval 1000 --split 98,2,0
        --clip-grad 1.0 --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95
        --init-method-std 0.006 --fp16 --exit-interval 1000 --checkpoint-activations
        --deepspeed-activation-checkpointing --zero-stage=1 --deepspeed_config=ds_config.json
        --tensorboard-dir T --no-pipeline-parallel --deepspeed --nproc-per-node 2"""
    words = [*line.split(), *tokenizer]
    log = megalith(*words, "--metrics-file", "m").stderr
    assert log.count("warning: --loss-scale 12 does nothing") == 1
    assert "--clip-grad 1.0 does nothing" not in log
    assert "2 ranks: tensor 1 x pipeline 1 x data 2, ZeRO 1" in log
    rows = steps(folder / "m")
    assert rows[0]["loss_scale"] == 4096
    assert max(row["grad_norm"] for row in rows) > 1
    assert learns(folder / "m")
    assert list(folder.glob("T/events.*"))

    # The same run in plain flags, with a dynamic scale.
    gone = {"--deepspeed", "--deepspeed_config=ds_config.json"}
    plain = [{"--loss-scale": "--initial-loss-scale"}.get(w, w) for w in words if w not in gone]
    plain += ["--initial-loss-scale", 4096]
    plain += ["--sample-order", "megatron-deepspeed"]
    megalith(*plain, "--metrics-file", "plain")
    assert losses(folder / "plain") == losses(folder / "m")
    assert "prefix" in megalith.error(*words, "--data-path", "./")


def test_megatrons_mixtral_job(megalith, text, real_data):
    """The flags that Megatron-LM publishes for Mixtral 8x7B on four nodes."""
    line = """--use-mcore-models --disable-bias-linear --seq-length 4096 --num-layers 32
        --max-position-embeddings 32768 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu
        --num-attention-heads 32 --group-query-attention --num-query-groups 8 --rotary-base 1000000
        --init-method-std 0.01 --attention-dropout 0.0 --hidden-dropout 0.0 --normalization RMSNorm
        --position-embedding-type rope --no-position-embedding --no-masked-softmax-fusion
        --untie-embeddings-and-output-weights --num-experts 8 --moe-router-topk 2
        --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2 --moe-grouped-gemm
        --moe-permute-fusion --moe-token-dispatcher-type alltoall --overlap-param-gather
        --overlap-grad-reduce --tokenizer-type Llama2Tokenizer --split 99990,8,2 --bf16
        --micro-batch-size 1 --global-batch-size 256 --lr 1e-4 --min-lr 1.0e-5 --weight-decay 0.1
        --train-iters 500000 --lr-decay-iters 320000 --lr-decay-style cosine --lr-warmup-iters 500
        --clip-grad 1.0 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 4
        --expert-model-parallel-size 8 --use-distributed-optimizer --sequence-parallel
        --num-layers-per-virtual-pipeline-stage 8 --log-interval 1 --save-interval 10000
        --eval-interval 1000 --eval-iters 10 --save run --load run --tensorboard-dir run/tensorboard
        --ckpt-format torch_dist --auto-detect-ckpt-format --no-load-optim --no-load-rng"""
    words = [*line.split(), "--data-path", text]
    words += ["--tokenizer-model", real_data / "text/mistral_v1_tokenizer.model"]
    plan = megalith.json("plan", *words, "--world-size", 32, "--gpu", "H100")
    assert plan["parameters"] == 46_702_792_704 and plan["fits"]
    assert (plan["pipeline_parallel"], plan["expert_parallel"]) == (4, 8)

    words += [*SMALL, "--num-query-groups", 2, "--ffn-hidden-size", 64, "--global-batch-size", 8]
    words += ["--train-iters", 12, "--lr-warmup-iters", 2, "--lr", 0.01, "--metrics-file", "m"]
    words += ["--pipeline-model-parallel-size", 2, "--num-layers-per-virtual-pipeline-stage", 2]
    megalith(
        "train", *words, "--eval-iters", 0, "--nproc-per-node", 4, "--expert-model-parallel-size", 2
    )
    assert learns(text.parent / "m")
    assert (
        json.loads((latest(text.parent / "run") / "config.json").read_text())["model_type"]
        == "mixtral"
    )


@pytest.mark.parametrize(
    ("model", "length", "gpus", "axis"),
    [
        ("Qwen3-30B-A3B", 4096, 8, "expert"),
        ("DeepSeek-V3", 4096, 256, "expert"),
        ("Meta-Llama-3.1-8B", 131072, 8, "context"),
    ],
)
def test_plan_finds_a_layout_that_fits(megalith, real_data, model, length, gpus, axis):
    words = ["--model-config", real_data / f"models/{model}.json", "--seq-length", length, "--bf16"]
    plan = megalith.json("plan", *words, "--world-size", gpus, "--gpu", "H100")
    assert max(rank["device_bytes"] for rank in plan["ranks"]) + plan["reserve_bytes"] < 80 << 30
    assert plan["fits"] and plan[f"{axis}_parallel"] > 1


def test_the_neox_job_in_both_spellings(megalith, real_data):
    folder = megalith.folder
    prepare(megalith, folder / "data", "enwik8/enwik8")
    shutil.copytree(real_data / "configs/neox", folder / "configs")
    curves = []
    for name in ("bf16_125M.yml", "bf16_125M_v2.0.yml"):
        words = ["train", "-d", "configs", name, "local_setup.yml", "--nproc-per-node", 2, *SMALL]
        log = megalith(
            *words, "--train-iters", 30, "--lr-decay-iters", 30, "--metrics-file", "m"
        ).stderr
        assert "parameters in bf16" in log
        assert "30 steps of 8 x 32 tokens" in log
        assert learns(folder / "m")
        saved = json.loads((folder / "checkpoints/iter_0000030/config.json").read_text())
        assert saved["model_type"] == "gpt_neox"
        curves.append(losses(folder / "m"))
        shutil.rmtree(folder / "checkpoints")
    assert curves[0] == curves[1]
