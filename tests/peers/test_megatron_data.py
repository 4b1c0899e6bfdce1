"""Our token files and sample order, live against megatron-core."""

import random
import subprocess
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support.runs import beside, json_lines

# megatron-core's fused kernels name torch.jit.script on import, and PyTorch has dropped it.
# The data sets use none of them.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import get_blend_from_list

LENGTH = 16
SEED = 4321
BYTES_EOD = 256
SPLIT_FLAGS = ["--train-data-path", "--valid-data-path", "--test-data-path"]


def write_pair(prefix, documents, dtype):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in documents:
        ids = [token for sequence in sequences for token in sequence]
        builder.add_document(torch.tensor(ids, dtype=torch.int64), list(map(len, sequences)))
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Twelve pairs that Megatron wrote, of every integer type, with some empty sequences."""
    folder = tmp_path_factory.mktemp("pairs")
    rng = random.Random(0)
    prefixes = []
    for i, dtype in enumerate([np.uint16, np.int32, np.int64, np.int16, np.uint8, np.int8] * 2):
        most = min(np.iinfo(dtype).max, 200_000)
        documents = [
            [[rng.randint(0, most) for _ in range(rng.choice([0, 1, 5, 16, 17, 90]))]]
            for _ in range(150 + 37 * i)
        ]
        prefixes.append(write_pair(folder / f"part{i}", documents, dtype))
    return prefixes


def assert_same_samples(megalith, sizes, flags, **source):
    config = GPTDatasetConfig(
        random_seed=SEED,
        sequence_length=LENGTH,
        tokenizer=SimpleNamespace(eod=0, vocab_size=1 << 20, unique_identifiers={}),
        path_to_cache=None,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **source,
    )
    datasets = BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()
    tool = beside(megalith, "print_samples")
    assert datasets[0] is not None
    for split, dataset in enumerate(datasets):
        if dataset is None:
            continue
        command = [tool, LENGTH, SEED, split, sizes[split], *flags]
        lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
        ours = [list(map(int, line.split())) for line in lines]
        samples = (dataset[i] for i in range(len(dataset)))
        assert ours == [[*s["tokens"].tolist(), s["labels"][-1].item()] for s in samples]


# An epoch of the first pair has about 200 samples, so these cover a part of one, and last epochs
# that are shuffled apart and together.
@pytest.mark.parametrize("samples", [1, 120, 210, 300, 370, 1000])
@pytest.mark.parametrize("split", ["90,7,3", "1,1,1", "100"])
def test_one_file(megalith, pairs, samples, split):
    flags = ["--data-path", pairs[0], "--split", split]
    assert_same_samples(megalith, [samples, 40, 9], flags, blend=([pairs[0]], None), split=split)


@pytest.mark.parametrize(
    "weights", [[1], [0.5, 0.3, 0.2], [1, 1, 1], [30, 70], [0.1] * 10, [0.1, 0.2, 0.7] * 4]
)
def test_weighted_blend(megalith, pairs, weights):
    words = [str(word) for pair in zip(weights, pairs, strict=False) for word in pair]
    flags = ["--data-path", *words, "--split", "8,1,1"]
    blend = get_blend_from_list(words)
    assert_same_samples(megalith, [1777, 300, 120], flags, blend=blend, split="8,1,1")


def test_unweighted_blend(megalith, pairs):
    flags = ["--data-path", *pairs[:4], "--split", "8,1,1"]
    assert_same_samples(megalith, [600, 50, 20], flags, blend=(pairs[:4], None), split="8,1,1")


def test_paths_for_each_split(megalith, pairs):
    lists = [["2", pairs[0], "1", pairs[1]], ["1", pairs[2]], pairs[3:6]]
    flags = [
        word for flag, words in zip(SPLIT_FLAGS, lists, strict=True) for word in (flag, *words)
    ]
    blends = [get_blend_from_list(words) for words in lists]
    assert_same_samples(megalith, [900, 400, 200], flags, blend_per_split=blends)


def test_preprocess_writes_the_bytes_that_megatron_would(megalith, tmp_path):
    texts = ["one", "", "zwölf 十二", ["a list", "of two"], "last"]
    (tmp_path / "in.jsonl").write_text(json_lines({"text": t} for t in texts))
    flags = ["--tokenizer-type", "bytes", "--append-eod"]
    megalith("preprocess", "--input", "in.jsonl", "--output-prefix", "ours", *flags)

    documents = []
    for text in texts:
        sequences = [list(s.encode()) for s in (text if isinstance(text, list) else [text]) if s]
        if sequences:
            sequences[-1].append(BYTES_EOD)
        documents.append(sequences)
    write_pair(tmp_path / "theirs", documents, np.uint16)
    for extension in ("bin", "idx"):
        ours = (tmp_path / f"ours_text_document.{extension}").read_bytes()
        assert ours == (tmp_path / f"theirs.{extension}").read_bytes()


def test_megatron_reads_and_orders_a_plain_text_as_we_do(megalith, tmp_path):
    text = "".join(f"Line {i} of the book.\n" for i in range(2000))
    (tmp_path / "book.txt").write_text(text)
    megalith(
        "preprocess", "--input", "book.txt", "--output-prefix", "p", "--tokenizer-type", "bytes"
    )
    prefix = str(tmp_path / "p_text_document")
    dataset = IndexedDataset(prefix)
    assert dataset.document_indices.tolist() == [0, 100]
    assert np.concatenate([dataset[i] for i in range(100)]).tolist() == list(text.encode())
    flags = ["--data-path", prefix, "--split", "9,1"]
    assert_same_samples(megalith, [50, 5, 0], flags, blend=([prefix], None), split="9,1")
