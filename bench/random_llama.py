"""A Llama of random weights and the jobs to give it, written with nothing but Python."""

import json
import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path

from shapes import Shape

RANK = 16
TEMPERATURE, TOP_P = 0.8, 0.9


@dataclass(frozen=True)
class Workload:
    shape: Shape  # A step of LoRA is `passes` rows of `length`.
    prompts: int  # Decoded at once.
    prompt_tokens: int
    new_tokens: int

    @property
    def places(self) -> list[int]:
        """What each example of a row takes. Any packing by size fills the rows with these."""
        return [self.shape.length // parts for parts in (2, 4, 8, 8)]


WORKLOADS = {
    "full": Workload(
        Shape("Llama 3 8B's shape", "llama", 32, 4096, 32, 8, 14336, 128256, 1, 2048, 4, 8),
        prompts=32,
        prompt_tokens=256,
        new_tokens=256,
    ),
    "tiny": Workload(
        Shape("a tiny Llama", "llama", 2, 32, 2, 1, 64, 320, 1, 128, 2, 2),
        prompts=2,
        prompt_tokens=8,
        new_tokens=4,
    ),
}


def tensor_sizes(shape: Shape) -> dict[str, list[int]]:
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    block = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [kv_width, width],
        "self_attn.v_proj": [kv_width, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [shape.mlp_width, width],
        "mlp.up_proj": [shape.mlp_width, width],
        "mlp.down_proj": [width, shape.mlp_width],
    }
    sizes = {"model.embed_tokens": [shape.vocab, width], "model.norm": [width]}
    for layer in range(shape.layers):
        sizes |= {f"model.layers.{layer}.{name}": size for name, size in block.items()}
    sizes["lm_head"] = [shape.vocab, width]
    return {f"{name}.weight": size for name, size in sizes.items()}


def model_bytes(shape: Shape) -> int:
    return 2 * sum(map(math.prod, tensor_sizes(shape).values()))


def as_bf16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def write_model(shape: Shape, folder: Path) -> None:
    """Every matrix repeats one pool of a prime length. Zeros would let a GPU run cool and fast."""
    folder.mkdir()
    config = shape.transformers_config() | {"tie_word_embeddings": False, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    sizes = tensor_sizes(shape)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    draw, count = random.Random(0), 262_139
    pool = b"".join(as_bf16(draw.gauss(0, shape.width**-0.5)) for _ in range(count)) * 2
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size in sizes.values():
            first = 2 * draw.randrange(count)
            values = pool[first : first + 2 * count] if len(size) == 2 else as_bf16(1)
            whole, rest = divmod(2 * math.prod(size), len(values))
            file.writelines([values] * whole + [values[:rest]])


def examples(work: Workload) -> list[dict[str, list[int]]]:
    """One step's, row by row. The first quarter of each is a prompt, which does not count."""
    draw, made = random.Random(1), []
    for places in work.places * work.shape.passes:
        ids, prompt = draw.choices(range(work.shape.vocab), k=places + 1), places // 4
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made


def prompts(work: Workload) -> list[str]:
    """A byte is a token."""
    draw = random.Random(2)
    return ["".join(draw.choices("abcdefgh", k=work.prompt_tokens)) for _ in range(work.prompts)]
