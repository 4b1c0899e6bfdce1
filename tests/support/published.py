"""Published models. GPT-2 must download; a test of any other is skipped where it does not."""

import pytest
from transformers import AutoTokenizer

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def published_tokenizer(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError as error:
        if name == GPT2:
            raise
        pytest.skip(f"{name} does not download: {error}")
