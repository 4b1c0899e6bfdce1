"""The families whose layers are not Llama's, and text towers, against transformers and PEFT.

tests/train/parity_test.cc compares their logits, gradients and steps.
"""

import copy
import json

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.families import COMMON, FAMILIES, MIXTURES
from support.pytorch import PROSE, mean_loss, open_model
from support.runs import GOLDENS, edit_json, latest, resume
from support.token_files import write_token_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

ROUNDING = 1e-5
LENGTH = 24
DATA = ["--data-path", "prose.txt", "--tokenizer-type", "bytes", "--seq-length", LENGTH]
RUN = [*DATA, "--data-kind", "documents", "--train-iters", 4, "--global-batch-size", 2]
RUN += ["--lr", 0.02]
IDS = [*PROSE.encode(), 256]
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@pytest.fixture(autouse=True)
def prose(megalith):
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")


def eager(model):
    """The default attention leaves out Gemma 2's cap on the scores."""
    model.set_attn_implementation("eager")
    return model


def assert_same_loss(megalith, name, model):
    # Whole windows only, since LongRoPE would treat a short last one differently.
    windows = (len(IDS) - 1) // LENGTH
    words = [*DATA, "--micro-batch-size", 1, "--eval-iters", windows]
    ours = megalith.json("eval", "--load", name, *words)["loss"]
    theirs = mean_loss(model, IDS[: windows * LENGTH + 1], LENGTH)
    assert ours == pytest.approx(theirs, abs=ROUNDING)


def with_random_adapter(model, **settings):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and "vis" not in name:
                weight += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_from_fresh_weights_and_its_adapters(megalith, family):
    (megalith.folder / "shape.json").write_text(json.dumps(FAMILIES[family]))
    result = megalith.json("train", "--model-config", "shape.json", *RUN, "--save", "base")
    base = megalith.folder / result["checkpoint"]
    model = eager(open_model(base))
    assert megalith.json("inspect", base)["parameters"] == model.num_parameters()
    assert_same_loss(megalith, base, model)

    # It passes the windows and the original context, where LongRoPE starts again.
    ids = IDS[:5]
    for _ in range(30):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    words = ["--prompt-tokens", ",".join(map(str, IDS[:5])), "--max-new-tokens", 30, "--ignore-eos"]
    assert (
        megalith.json("generate", "--load", base, "--temperature", 0, *words)["tokens"] == ids[5:]
    )

    megalith("train", "--load", base, "--lora-rank", 3, *RUN, "--save", "ours")
    adapted = PeftModel.from_pretrained(copy.deepcopy(model), latest(megalith.folder / "ours"))
    assert_same_loss(megalith, "ours", adapted)
    megalith("convert", "--load", "ours", "--merge-lora", "--save", "merged")
    assert_same_loss(megalith, "ours", eager(open_model(megalith.folder / "merged")))

    targets = ["q_proj", "o_proj"] if family in MIXTURES else "all-linear"
    theirs = with_random_adapter(model, target_modules=targets, task_type="CAUSAL_LM")
    theirs.save_pretrained(megalith.folder / "theirs")
    assert_same_loss(megalith, "theirs", theirs.eval())


@pytest.mark.parametrize("family", ["gemma4", "ministral3"])
def test_null_rope_parameters_are_the_familys_own(megalith, family):
    config = FAMILIES[family] | {"rope_parameters": None}
    (megalith.folder / "shape.json").write_text(json.dumps(config))
    megalith("train", "--model-config", "shape.json", *RUN, "--save", "out")
    edit_json(latest(megalith.folder / "out") / "config.json", lambda saved: saved.update(config))
    assert_same_loss(megalith, "out", open_model(latest(megalith.folder / "out")))


def test_a_longer_context_leaves_longropes_magnitude_alone(megalith):
    (megalith.folder / "shape.json").write_text(json.dumps(FAMILIES["phi3"]))
    words = [*RUN, "--max-position-embeddings", 500, "--save", "out"]
    megalith("train", "--model-config", "shape.json", *words)
    saved = open_model(latest(megalith.folder / "out"))
    first = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**copy.deepcopy(FAMILIES["phi3"]))
    )
    assert saved.config.max_position_embeddings == 500
    assert saved.model.rotary_emb.attention_scaling == first.model.rotary_emb.attention_scaling


def text_config(family, **changes):
    return {key: value for key, value in FAMILIES[family].items() if key != "model_type"} | changes


VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 24, "num_position_embeddings": 4, "patch_size": 2}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]}
GEMMA4_VISION = VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
TOWERS = {
    "gemma3": (text_config("gemma3"), VISION),
    "gemma4": (
        text_config("gemma4_small", pad_token_id=0),
        GEMMA4_VISION | {"use_clipped_linears": True},
    ),
    "mistral3": (FAMILIES["ministral3"], VISION | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (text_config("qwen3_5"), QWEN_VISION),
    "qwen3_vl": (COMMON | {"head_dim": 6, "rope_parameters": MROPE}, QWEN_VISION),
    "qwen2_5_vl": (COMMON | {"rope_parameters": MROPE}, QWEN_VISION),
}


def open_multimodal(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def tensors_in(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("kind", TOWERS)
def test_a_text_tower_trains_and_the_rest_is_written_back(megalith, kind):
    torch.manual_seed(0)
    text, vision = copy.deepcopy(TOWERS[kind])
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    base = megalith.folder / "base"
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    extra = {"mtp.fc.weight": torch.randn(3, 4, 5).bfloat16(), "mtp.count": torch.tensor(7)}
    if kind == "gemma4":
        extra["model.language_model.layers.3.self_attn.k_proj.weight"] = torch.randn(32, 24)
    save_file(tensors_in(base) | extra, base / "model.safetensors", {"format": "pt"})
    (base / "preprocessor_config.json").write_text('{"size":  16}')
    (base / "my_data.json").write_text("{}")
    assert_same_loss(megalith, base, open_multimodal(base))

    layout = ["--nproc-per-node", "2", "--tensor-model-parallel-size", "2"]
    megalith("train", "--load", base, *RUN, *layout, "--save", "run", "--exit-interval", 1)
    megalith(*resume(), "--save-interval", 1, "--keep-last", 1)
    lora = ["--lora-rank", 3, "--lora-trainable-tokens", 101, 116]
    megalith("train", "--load", base, *lora, *RUN, "--save", "lora")
    megalith("convert", "--load", "lora", "--merge-lora", "--save", "merged")
    before = tensors_in(base)
    for name in ("run", "merged"):
        folder = latest(megalith.folder / name) if name == "run" else megalith.folder / name
        after = tensors_in(folder)
        assert after.keys() == before.keys()
        changed = {key for key in before if not torch.equal(before[key], after[key])}
        assert changed and not {key for key in changed if "vis" in key or key in extra}
        assert all(before[key].dtype == after[key].dtype for key in before)
        assert not (folder / "my_data.json").exists()
        assert (folder / "preprocessor_config.json").read_text() == '{"size":  16}'
        assert_same_loss(megalith, name, open_multimodal(folder))

    # Our adapter opens on either class, and PEFT's on the whole model opens here.
    for auto in [AutoModelForImageTextToText] + [AutoModelForCausalLM] * (kind == "qwen3_5"):
        model = auto.from_pretrained(base, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, latest(megalith.folder / "lora"))
        assert_same_loss(megalith, "lora", model)
    targets = r".*language_model.*\.(q|down)_proj" if kind == "gemma4" else ["q_proj", "down_proj"]
    theirs = with_random_adapter(open_multimodal(base), target_modules=targets)
    theirs.save_pretrained(megalith.folder / "theirs")
    assert_same_loss(megalith, "theirs", theirs.eval())

    # With fresh weights there is only the text model.
    megalith("train", "--model-config", base, *RUN, "--save", "fresh")
    assert_same_loss(megalith, "fresh", open_model(latest(megalith.folder / "fresh")))


# Of the text model, as transformers counts it.
PUBLISHED = {
    "gemma2_2b": 2_614_341_888,
    "gemma3_1b_it": 999_885_952,
    "olmo2_7b": 7_298_617_344,
    "phi-3_5": 3_821_079_552,
    "phi-4": 3_836_021_760,
    "ministral3_3b_2512": 3_429_006_336,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3-VL-2B-Instruct": 1_720_574_976,
    "gemma-4-26B-A4B": 25_233_141_760,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen3-30B-A3B": 30_532_122_624,
    "Mixtral-8x7B-v0.1": 46_702_792_704,
    "DeepSeek-V3": 671_026_404_352,
    "gpt-oss-20b": 20_914_757_184,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_plan_with_their_parameter_counts(megalith, real_data, name):
    file = real_data / "models" / f"{name}.json"
    words = ["plan", "--model-config", file, "--seq-length", 2048]
    assert megalith.json(*words)["parameters"] == PUBLISHED[name]
    config = json.loads(file.read_text())
    text = config.get("text_config", config)
    text["model_type"] = text["model_type"].replace("_vl_text", "")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text))
    assert model.num_parameters() == PUBLISHED[name]


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        *((name, "--rotary-base 3e5") for name in ("neox_parallel", "qwen3_5", "olmo3")),
        ("gemma3", "--rotary-base 7"),
        ("llama3", "--rope-scaling-factor 16 --rotary-base 3e5"),
        ("mistral", "--rotary-seq-len-interpolation-factor 4"),
        ("smollm3", "--use-rope-scaling --rotary-base 7"),
        ("qwen3", "--yarn-factor 4 --rotary-base 3e5"),
        ("gemma3", "--yarn-factor 4"),
    ],
)
def test_a_longer_context_opens_in_transformers_as_it_was_trained(megalith, variant, flags):
    before = eager(open_model(GOLDENS / variant))
    context = 4 * before.config.max_position_embeddings
    ids = [id % before.config.vocab_size for id in IDS[: LENGTH + 1]]
    write_token_file(megalith.folder / "ids", [ids])
    words = ["--data-path", "ids", "--split", 1, "--seq-length", LENGTH, "--micro-batch-size", 1]
    words += ["--max-position-embeddings", context, *flags.split(), "--lr", 0, "--train-iters", 1]
    result = megalith.json("train", "--load", GOLDENS / variant, *words, "--save", "long")
    after = eager(open_model(megalith.folder / result["checkpoint"]))
    assert after.config.max_position_embeddings == context
    assert result["loss"] == pytest.approx(mean_loss(after, ids, LENGTH), abs=ROUNDING)
    assert result["loss"] != pytest.approx(mean_loss(before, ids, LENGTH), abs=ROUNDING)
    megalith(*resume("long"), *words, "--train-iters", 2)
