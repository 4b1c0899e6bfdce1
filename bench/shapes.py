"""The benchmark models, each described once for both trainers."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    title: str
    family: str  # gpt2, llama or qwen2
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocab: int
    batch: int  # Sequences in a pass.
    length: int
    steps: int  # Timed, after the warm-up.
    passes: int = 1  # In a step.
    dropout: float = 0.0

    @property
    def tokens(self) -> int:
        return self.passes * self.batch * self.length

    @property
    def flops_per_token(self) -> float:
        """Products with weights, and causal attention counted at half."""
        kv_width = self.width // self.heads * self.kv_heads
        mlp = (2 if self.family == "gpt2" else 3) * self.mlp_width
        weights = self.width * (self.layers * (2 * self.width + 2 * kv_width + mlp) + self.vocab)
        return 6.0 * (weights + self.layers * self.length * self.width)

    def megalith_flags(self) -> list[str]:
        flags = f"""--num-layers {self.layers} --hidden-size {self.width}
            --num-attention-heads {self.heads} --num-query-groups {self.kv_heads}
            --ffn-hidden-size {self.mlp_width} --vocab-size {self.vocab}
            --seq-length {self.length} --micro-batch-size {self.batch}
            --global-batch-size {self.passes * self.batch}
            --hidden-dropout {self.dropout:g} --attention-dropout {self.dropout:g}
            --lr 1e-4 --mock-data"""
        if self.family != "gpt2":
            flags += " --swiglu --normalization RMSNorm --position-embedding-type rope"
            flags += " --disable-bias-linear"
        if self.family == "qwen2":
            flags += " --add-qkv-bias"
        return flags.split()

    def transformers_config(self) -> dict[str, int | float | bool | str]:
        common: dict[str, int | float | bool | str] = {
            "model_type": self.family,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.length,
            "vocab_size": self.vocab,
            "tie_word_embeddings": True,
            "use_cache": False,
        }
        if self.family == "gpt2":
            # PyTorch's fused GELU: the same function as gelu_new, and faster.
            common |= {"activation_function": "gelu_pytorch_tanh", "n_inner": self.mlp_width}
            return common | {f"{part}_pdrop": self.dropout for part in ("resid", "embd", "attn")}
        return {**common, "num_key_value_heads": self.kv_heads, "intermediate_size": self.mlp_width}


SHAPES = {
    "gpt2": Shape("GPT-2 124M", "gpt2", 12, 768, 12, 12, 3072, 50257, 1, 1024, 3),
    "smollm2": Shape("SmolLM2-135M shape", "llama", 30, 576, 9, 3, 1536, 49152, 1, 1024, 3),
    "llama68m": Shape("Llama 68M", "llama", 2, 768, 12, 12, 3072, 32000, 2, 512, 5),
    "small": Shape("Llama, 4 layers, 256 wide", "llama", 4, 256, 4, 4, 688, 4096, 8, 256, 12),
    "gpt2-four": Shape("GPT-2 124M", "gpt2", 12, 768, 12, 12, 3072, 50257, 1, 1024, 1, 4),
    # Mostly model state, as a model is that needs ZeRO.
    "deep": Shape("Llama, 32 layers, 640 wide", "llama", 32, 640, 10, 10, 1728, 8192, 1, 64, 1, 4),
    # 524,288 tokens a step, for one large GPU.
    "gpt2-gpu": Shape("GPT-2 124M", "gpt2", 12, 768, 12, 12, 3072, 50257, 32, 1024, 5, 16),
    "qwen-gpu": Shape("Qwen2.5-1.5B shape", "qwen2", 28, 1536, 12, 2, 8960, 151936, 8, 1024, 2, 64),
    "tiny": Shape("A tiny Qwen2", "qwen2", 1, 32, 2, 1, 64, 128, 2, 32, 2, 2),
}
SHAPES["gpt2-dropout"] = replace(SHAPES["gpt2"], title="GPT-2 124M, dropout 0.1", dropout=0.1)
SHAPES |= {f"gpt2-{n}": replace(SHAPES["gpt2"], length=n, steps=1) for n in (4096, 8192)}
WARM_UP_STEPS = 1
