"""The real cuDNN, with no GPU, builds the attention of real jobs for each kind of GPU.

That shows that it accepts our graphs, and what workspace it wants. It shows no number and no speed.
`pytest -s` prints the table, and MEGALITH_FULL=1 tries both libraries on every kind.
"""

import json
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from conftest import Megalith
from support.runs import beside

MEGALITH = Megalith(None)
TOOL = beside(MEGALITH, "attention_routes")
pytestmark = pytest.mark.skipif(not TOOL.exists(), reason="needs the CUDA toolkit, with its stubs")

# The build's own cuDNN, and the newer one that PyTorch brings.
LIBRARIES = {"built": "", "newer": sysconfig.get_path("purelib") + "/nvidia/cudnn/lib"}
# Multiprocessors, a block's most shared memory and the L2 cache, of an A100, L40S, H100, B200 and
# RTX PRO 6000. All are given 80 GiB, so that one plan serves for all.
GPUS = {
    80: (108, 166_912, 40 << 20),
    89: (142, 101_376, 96 << 20),
    90: (132, 232_448, 50 << 20),
    100: (148, 232_448, 126 << 20),
    120: (188, 101_376, 128 << 20),
}
MEMORY = 80 << 30
# Each pair compiles kernels for half a minute.
PAIRS = [("built", 80), ("newer", 90), ("built", 100), ("newer", 120)]
if os.environ.get("MEGALITH_FULL"):
    PAIRS = [(library, sm) for library in LIBRARIES for sm in GPUS]

GPT2 = (
    "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --vocab-size 50257 "
    "--seq-length 1024 --attention-dropout 0.1 --bf16"
)
LLAMA = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
    "--group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm "
    "--position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights "
    "--vocab-size 128256 --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 1 --bf16"
)
PACKED = "--lora-rank 16 --data-kind examples"
SHARDED = "--zero-stage 3 --recompute-granularity full"
JOBS = {
    "GPT-2, dropout": f"{GPT2} --micro-batch-size 32",
    "GPT-2, dropout, packed 4 x 999": f"{GPT2} {PACKED} --micro-batch-size 4 --seq-length 999",
    "Llama LoRA, packed 2,048": f"{LLAMA} {PACKED} --seq-length 2048",
    "Llama LoRA, packed 8,192": f"{LLAMA} {PACKED} --seq-length 8192",
    "Llama LoRA, packed 2,048, any order": (
        f"{LLAMA} {PACKED} --seq-length 2048 --allow-nondeterministic"
    ),
    "Llama, dense 32,768": f"{LLAMA} {SHARDED} --seq-length 32768",
    "Llama, window 4,096 of 8,192": f"{LLAMA} {SHARDED} --seq-length 8192 --window-size 4095,0",
    "generate": f"{LLAMA} --lora-rank 16 --seq-length 8192",
    "generate, window": f"{LLAMA} --lora-rank 16 --seq-length 8192 --window-size 4095,0",
}


def properties(sm):
    multiprocessors, shared_memory, l2 = GPUS[sm]
    return {
        "deviceName": f"sm_{sm}",
        "deviceVer": 10 * sm,
        "driverVer": 13000,
        "multiProcessorCount": multiprocessors,
        "maxSharedMemoryPerBlock": 49152,
        "maxSharedMemoryPerBlockOptin": shared_memory,
        "oversizedSharedMemoryPerBlock": 0,
        "reservedSharedMemoryPerBlock": 1024,
        "warpSize": 32,
        "regsPerBlock": 65536,
        "maxRegistersPerSM": 65536,
        "maxCtasPerSM": 24 if sm in (89, 120) else 32,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 1536 if sm in (89, 120) else 2048,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "totalGlobalMem": MEMORY,
        "l2CacheSize": l2,
        "memoryBusWidth": 5120,
        "smClockRateKHz": 1_700_000,
        "memClockRateKHz": 2_600_000,
        "supportCoopLaunch": 1,
        "pciDeviceId": 0,
        "cudaDeviceId": 0,
        "isTccDriver": 0,
    }


def ask(*command, **variables):
    done = subprocess.run(
        command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@cache
def plan(name):
    """What `plan` says of the job as it stands, and not of the layout that it would choose."""
    flags, ranks = JOBS[name], 8 if SHARDED in JOBS[name] else 1
    layout = [] if ranks > 1 else ["--zero-stage", "1"]
    size = ["--world-size", str(ranks), "--device-memory", str(MEMORY >> 30) + "GiB"]
    return ask(MEGALITH.program, "plan", *flags.split(), *layout, *size, "--json")


def settings_of(flags):
    return {f"--{flag}": values for flag, *values in map(str.split, flags.split("--")[1:])}


def routes(library, sm):
    jobs = {}
    for name, flags in JOBS.items():
        planned = plan(name)
        others = planned["reserve_bytes"] - planned["attention_workspace_bytes"]
        jobs[name] = {
            "flags": settings_of(flags),
            "ranks": len(planned["ranks"]),
            "spare_bytes": MEMORY - planned["ranks"][0]["device_bytes"] - others,
            "generates": name.startswith("generate"),
        }
    request = json.dumps({"sm": sm, "properties": properties(sm), "jobs": jobs})
    return ask(TOOL, request, LD_LIBRARY_PATH=LIBRARIES[library])


@pytest.fixture(scope="module")
def answers():
    for name in JOBS:
        assert plan(name)["fits"], name
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = dict(zip(PAIRS, pool.map(lambda pair: routes(*pair), PAIRS), strict=True))
    for name in JOBS:
        print(f"\n{name}: plan gives {plan(name)['attention_workspace_bytes'] >> 20} MiB")
        for (_, sm), jobs in found.items():
            job = jobs[name]
            print(
                f"  {job['cudnn']} sm_{sm:<4}{job['bytes'] >> 20:>6} MiB ",
                *job["routes"],
                sep=" | ",
            )
    return found


def backward_pass(name, sm, version):
    """The table of docs/gpu.md."""
    form = "ragged" if "packed" in name else "dense"
    if "any order" in name:
        return ("masked" if sm == 120 else form) + ", in any order"
    if sm == 100:
        return f"{form}, " + (
            "in any order" if "dropout" in name else "repeatable in linear memory"
        )
    is_long = "32,768" in name or "window" in name
    if sm == 90 and version >= 92500 and ("packed" in name or is_long):
        return f"{form}, repeatable in linear memory"
    if "32,768" in name:
        return "dense, in any order"
    return ("masked" if "packed" in name else "dense") + ", repeatable"


def test_the_newer_library_has_the_linear_backward_pass(answers):
    assert answers["newer", 90]["generate"]["cudnn"] >= 92500


@pytest.mark.parametrize(("library", "sm"), PAIRS)
def test_every_job_takes_cudnn_within_its_plan(answers, library, sm):
    for name, job in answers[library, sm].items():
        assert all(route.startswith("cuDNN") for route in job["routes"]), (name, job)
        if name.startswith("generate"):
            # `plan` is for training. This much lies well within what it allows for CUDA itself.
            assert job["routes"] == ["cuDNN, paged"] and 0 < job["bytes"] <= 32 << 20
            continue
        assert 0 < job["bytes"] <= plan(name)["attention_workspace_bytes"], name
        expected = backward_pass(name, sm, job["cudnn"])
        assert f"cuDNN, {expected}" in job["routes"], (name, job)
        is_news = "any order" in expected and "any order" not in name
        assert bool(job["why_unrepeatable"]) == is_news, (name, job)


def test_experts_and_a_long_context_on_hopper(tmp_path):
    """One layer of each, with the ranks that `plan` chooses for the whole model on H100s."""
    qwen3 = {"vocab_size": 151936, "hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128}
    configs = {
        "qwen3_moe": qwen3 | {"num_experts": 128, "moe_intermediate_size": 768},
        "deepseek_v3": {"first_k_dense_replace": 0},  # Its other sizes are the family's defaults.
    }
    for name, config in configs.items():
        (tmp_path / name).write_text(
            json.dumps(config | {"model_type": name, "num_hidden_layers": 1})
        )
    common = f"--bf16 --seq-length 4096 --micro-batch-size 1 --model-config {tmp_path}"
    tensor = "--tensor-model-parallel-size 2 --sequence-parallel"
    jobs = {
        "Qwen3 alone": (1, f"{common}/qwen3_moe"),
        "Qwen3": (8, f"{common}/qwen3_moe --expert-model-parallel-size 4"),
        "DeepSeek": (8, f"{common}/deepseek_v3 {tensor} --expert-model-parallel-size 4"),
        "Llama": (
            8,
            f"{LLAMA} --num-layers 1 --seq-length 131072 {tensor} --context-parallel-size 4",
        ),
    }
    jobs = {
        name: {
            "flags": settings_of(flags),
            "ranks": ranks,
            "spare_bytes": 2 << 30,
            "generates": False,
        }
        for name, (ranks, flags) in jobs.items()
    }
    request = json.dumps({"sm": 90, "properties": properties(90), "jobs": jobs})
    found = ask(TOOL, request, LD_LIBRARY_PATH=LIBRARIES["newer"])
    for name, job in found.items():
        assert all(route.startswith("cuDNN") for route in job["routes"]), (name, job)
        assert not job["why_unrepeatable"], (name, job)
    assert found["Qwen3 alone"]["grouped"] == ["input gradient", "output"]
