"""gpu_check.py's rows for mixtures of experts and for a long context, each shrunk to one card.

The layers keep their published sizes. There are fewer of them, with a vocabulary of 32,000, and
DeepSeek-V3 has fewer experts.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_jobs import skip_if_too_large
from gpu_machine import Machine
from runs import RunFailed, measure
from shapes import WARM_UP_STEPS


@dataclass(frozen=True)
class LargeModel:
    layers: int
    length: int
    config: dict[str, Any]  # What it leaves out has its family's default.


LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8}
QWEN3 = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128}
QWEN3 |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DEEPSEEK = {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "n_routed_experts": 32}
MODELS = {
    "Mixtral 8x7B, 1 layer": LargeModel(1, 4096, LLAMA | {"model_type": "mixtral"}),
    "Qwen3-30B-A3B, 2 layers": LargeModel(2, 4096, QWEN3),
    "DeepSeek-V3, 1 layer, 32 experts": LargeModel(1, 4096, DEEPSEEK),
    "Llama 3 8B, 2 layers, 128k tokens": LargeModel(2, 131072, LLAMA | {"model_type": "llama"}),
}
TINY = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 16, "vocab_size": 512}
TINY |= {"num_attention_heads": 8, "num_key_value_heads": 8}


def train_large_model(machine: Machine, folder: Path, name: str) -> str:
    length = 64 if machine.rehearse else MODELS[name].length
    config = MODELS[name].config | {"max_position_embeddings": length, "vocab_size": 32000}
    config["num_hidden_layers"] = MODELS[name].layers
    (path := folder / "large.json").write_text(
        json.dumps(config | (TINY if machine.rehearse else {}))
    )
    flags = f"""train --mock-data --bf16 --seq-length {length} --micro-batch-size 1 --log-interval 1
        --train-iters {WARM_UP_STEPS + 3} --device {machine.device} --model-config"""
    try:
        run = measure([*machine.megalith(60), *flags.split(), str(path)], may_be_cut=True)
    except RunFailed as error:
        skip_if_too_large(error)
        raise
    if machine.rehearse:
        return "ran at a tiny size"
    mfu = re.findall(r"MFU: (\S+)", run.log)
    return f"{length / run.seconds:,.0f} tokens/s" + (f", MFU {mfu[-1]}" if mfu else "")
