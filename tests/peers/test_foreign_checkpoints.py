"""Every layout that we read, written by the real torch.save, gives its model's logits."""

import json
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from support.foreign_files import (
    CONTEXT,
    HEADS,
    LAYERS,
    WIDTH,
    adam_state,
    assert_moments_follow_their_weights,
    ends_of,
    layer_state,
    legacy_state,
    megatron_args,
    random_model,
    save,
    save_lone,
    save_zero,
)
from support.pytorch import open_model
from support.runs import edit_json, steps

TOKENS = torch.tensor([list(b"A heron waits below.")])
ROUNDING = 1e-5


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def run(megalith):
    return megalith.folder / "run"


def assert_loads_as(megalith, model, path="run"):
    megalith("convert", "--load", path, "--save", "hf")
    found = open_model(megalith.folder / "hf")(TOKENS).logits
    torch.testing.assert_close(found, model(TOKENS).logits, atol=ROUNDING, rtol=0)
    report = megalith.json("inspect", path)
    assert report["parameters"] == model.num_parameters()
    return report


def rounded(tensors):
    return {key: value.bfloat16() for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"_use_new_zipfile_serialization": False}),
        ("gpt_neox", {"pickle_protocol": 4}),
        ("llama", {}),
    ],
)
def test_pytorch_model_bin(megalith, run, family, options):
    model = random_model(family)
    model.config.save_pretrained(run)
    state = model.state_dict(keep_vars=True)
    # Views of every kind: transposed, in the middle of a larger storage, and with gaps.
    for i, (key, value) in enumerate(list(state.items())[1:-1]):
        wide = torch.stack([value + 1, value], dim=-1)[..., 1]
        state[key] = [value.t().contiguous().t(), torch.stack([value + 1, value])[1], wide][i % 3]
    state["h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    save(state, run / "pytorch_model.bin", **options)
    assert_loads_as(megalith, model)


def test_sharded_bin_keeps_its_type_or_takes_the_one_asked_for(megalith, run):
    model = random_model("llama")
    model.config.save_pretrained(run)
    state = model.state_dict()
    files = {key: f"pytorch_model-{i % 2}.bin" for i, key in enumerate(state)}
    for file in set(files.values()):
        save({key: state[key].half() for key in state if files[key] == file}, run / file)
    (run / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for flags, dtype in [([], torch.half), (["--bf16"], torch.bfloat16), (["--fp32"], torch.float)]:
        megalith("convert", "--load", "run", "--save", dtype, *flags)
        found = load_file(megalith.folder / str(dtype) / "model.safetensors")
        expected = {key: value.half().to(dtype) for key, value in state.items()}
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_an_archive_that_a_zip_tool_packed_again(megalith, run, monkeypatch):
    model = random_model("llama")
    model.config.save_pretrained(run)
    save(model.state_dict(), run / "first.pt")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)  # As if it were over 4 GiB.
    source = zipfile.ZipFile(run / "first.pt")
    with zipfile.ZipFile(run / "pytorch_model.bin", "w") as again:
        for name in source.namelist():
            method = zipfile.ZIP_STORED if "/data/" in name else zipfile.ZIP_DEFLATED
            again.writestr(name, source.read(name), method)
    assert_loads_as(megalith, model)


@pytest.mark.parametrize(
    ("family", "version", "layout", "changes"),
    [
        ("gpt2", None, {"order": "parts", "body": "transformer", "attention": "attention"}, {}),
        ("gpt2", 1.0, {"order": "channel", "body": "transformer", "attention": "attention"}, {}),
        ("gpt2", 3.0, {}, {}),
        ("llama", 3.0, {}, {}),
        ("llama", 3.0, {"order": "parts"}, {"ds_sequence_parallel_fpdt": False}),
    ],
)
def test_legacy_megatron_with_uneven_stages(megalith, run, family, version, layout, changes):
    model = random_model(family)
    args = megatron_args(model, 2, pipeline_model_parallel_size=2, **changes)
    top = {"args": args, "iteration": 7} | ({"checkpoint_version": version} if version else {})
    for stage, layers in enumerate([[0], [1, 2]]):
        for rank in range(2):
            state = {**top, "model": legacy_state(model, rank, 2, layers, **layout)}
            file = run / f"iter_0000007/mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt"
            save(state, file, _use_new_zipfile_serialization=version == 3.0)
    assert assert_loads_as(megalith, model)["iteration"] == 7


def test_megatrons_masters_and_moments_in_mixed_precision(megalith, run):
    model = random_model("gpt2")

    def leaves(tree):
        return (
            [x for value in tree.values() for x in leaves(value)]
            if isinstance(tree, dict)
            else [tree]
        )

    def halved(tree):
        return {k: halved(v) for k, v in tree.items()} if isinstance(tree, dict) else tree.half()

    for rank in range(2):
        state = legacy_state(model, rank, 2)
        groups = [[x for x in leaves(state) if x.dim() == axes] for axes in (2, 1)]
        optimizer = {"optimizer": adam_state(groups), "fp32_from_fp16_params": groups}
        optimizer["grad_scaler"] = {"scale": torch.tensor([512.0]), "growth_tracker": 1}
        top = {"args": megatron_args(model, 2), "iteration": 7, "checkpoint_version": 3.0}
        top |= {"model": halved(state), "optimizer": optimizer}
        save(top, run / f"iter_0000007/mp_rank_{rank:02}/model_optim_rng.pt")
    assert_moments_follow_their_weights(megalith, "--load", "run", iteration=7, steps=3)
    job = ["train", "--load", "run", "--mock-data", "--fp16", "--loss-scale-window", 2]
    megalith(*job, "--train-iters", 9, "--global-batch-size", 2, "--metrics-file", "m")
    assert [row["loss_scale"] for row in steps(megalith.folder / "m")] == [512, 1024]


def test_a_lone_file_with_gains_stored_less_one(megalith):
    model = random_model("gpt2")
    state = legacy_state(model, 0, 1)
    body = state["language_model"]["encoder"]
    body |= {key: value - 1 for key, value in body.items() if key.endswith("norm.weight")}
    save_lone(model, megalith.folder / "any.pt", state, apply_layernorm_1p=True, dmc_cr=4.0)
    report = assert_loads_as(megalith, model, "any.pt")
    assert report["arguments"]["dmc_cr"] == "4" and "iteration" not in report


def test_a_file_without_args_takes_a_config_json(megalith, run):
    model = random_model("gpt2")
    state = legacy_state(model, 0, 1, order="parts", body="transformer", attention="attention")
    save({"iteration": 9, "model": state}, run / "release/mp_rank_00/model_optim_rng.pt")
    (run / "latest_checkpointed_iteration.txt").write_text("release\n")
    assert "stores no args" in megalith.error("convert", "--load", "run", "--save", "hf")
    model.config.save_pretrained(run)
    assert "iteration" not in assert_loads_as(megalith, model)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_experts": 8}, "no tensor for decoder.layers.0.mlp.router.weight"),
        ({"num_experts": [8]}, "Megatron-DeepSpeed's experts"),
        ({"squared_relu": True}, "squared_relu"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"num_layers": LAYERS + 1}, "no tensor for decoder.layers.3."),
        ({"num_layers": LAYERS - 1}, "holds blocks.2."),
        ({"ffn_hidden_size": 50}, "mlp.linear_fc1.weight is [96, 32]"),
        ({"untie_embeddings_and_output_weights": False}, "tied embedding"),
        ({"hidden_size": -1}, "-1 as its argument hidden_size"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(megalith, changes, named):
    save_lone(random_model("llama"), megalith.folder / "model_optim_rng.pt", **changes)
    assert named in megalith.error("convert", "--load", "model_optim_rng.pt", "--save", "hf")


def save_pipeline(folder, items_of, top, tp, tied=(), zero=False):
    """With ZeRO, the layer files are in bf16, so that only the shards give the logits."""
    for rank in range(tp):
        items = items_of(rank)
        for item, state in items.items():
            file = folder / f"layer_{item:02}-model_{rank:02}-model_states.pt"
            save(rounded(state) if zero else state, file)
        for stage in range(2):
            masters = {
                f"{'tied_modules.embed' if item in tied else item}.{key}": value
                for item, state in items.items()
                for key, value in state.items()
                if (item > 2) == stage and "inv_freq" not in key
            }
            number = stage * tp + rank
            shapes = save_zero(folder, masters, 1, 3, number, "bf16_") if zero else None
            state = {**top, "module": None, "param_shapes": shapes}
            save(state, folder / f"mp_rank_{number:02}_model_states.pt")
    (folder.parent / "latest").write_text(folder.name)


@pytest.mark.parametrize(("family", "zero"), [("gpt2", False), ("gpt2", True), ("llama", True)])
def test_megatron_deepspeed_layer_files(megalith, run, family, zero):
    model = random_model(family)

    def items_of(rank):
        embedding, norm, head = ends_of(model, rank, 2)
        last = embedding if family == "gpt2" else {"lm_head.weight": head}
        if zero and family == "gpt2":  # The last stage never trains its copy of the positions.
            last = last | {"position_embeddings.weight": torch.ones(CONTEXT, WIDTH)}
        layers = {i + 2: layer_state(model, i, rank, 2) for i in range(LAYERS)}
        return {1: embedding, **layers, LAYERS + 2: norm, LAYERS + 3: last}

    top = {"args": megatron_args(model, 2, consumed_train_samples=96), "iteration": 12}
    tied = [1, LAYERS + 3] if family == "gpt2" else []
    save_pipeline(run / "global_step12", items_of, top, 2, tied, zero)
    (run / "latest_checkpointed_iteration.txt").write_text("12")
    report = assert_loads_as(megalith, model)
    assert (report["iteration"], report["consumed_samples"]) == (12, 96)
    if zero:
        assert_moments_follow_their_weights(megalith, "--load", "run", iteration=12, steps=3)

    (run / "global_step12/layer_03-model_01-model_states.pt").unlink()
    for shard in run.glob("*/*optim_states.pt"):
        shard.unlink()
    message = megalith.error("convert", "--load", "run", "--save", "again")
    assert "decoder.layers.1." in message and "tensor rank 1" in message


def test_megatron_deepspeed_without_a_pipeline(megalith, run):
    model = random_model("gpt2")
    for rank in range(2):
        state = {"module": legacy_state(model, rank, 2), "args": megatron_args(model, 2)}
        save(state, run / f"global_step5/mp_rank_{rank:02}_model_states.pt")
    assert_loads_as(megalith, model)


NEOX = {
    "num-layers": LAYERS,
    "hidden-size": WIDTH,
    "num-attention-heads": HEADS,
    "seq-length": CONTEXT,
    "max-position-embeddings": CONTEXT,
    "pos-emb": "rotary",
    "no-weight-tying": True,
    "model-parallel-size": 2,
}
NEOX_LLAMA = {
    "norm": "rmsnorm",
    "rms_norm_epsilon": 1e-5,
    "activation": "swiglu",
    "intermediate_size": 144,
    "num_kv_heads": 2,
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
}


def neox_items(model, rank, old_llama):
    embedding, norm, head = ends_of(model, rank, 2)
    llama = model.config.model_type == "llama"
    items = {0: embedding, LAYERS + 4: {"final_linear.weight": head}}
    items[LAYERS + 3] = {f"norm.{key}": value for key, value in norm.items()}
    for layer in range(LAYERS):
        state = layer_state(model, layer, rank, 2, "parts" if llama else "group", "attention")
        state["attention.rotary_emb.inv_freq"] = torch.ones(2)
        if llama:
            gate, up = state.pop("mlp.dense_h_to_4h.weight").chunk(2)
            down = state.pop("mlp.dense_4h_to_h.weight")
            new = {"linear1": torch.cat([up, gate]), "linear2": down}
            mlp = {"w1": gate, "w3": up, "w2": down} if old_llama else new
            state |= {f"mlp.{name}.weight": value for name, value in mlp.items()}
        elif model.config.use_parallel_residual:
            for key in ["attention.dense.bias", "mlp.dense_4h_to_h.bias"]:
                state[key] = state[key] * [0.25, 0.75][rank]
        items[layer + 2] = state
    gain = "norm.scale" if llama else "norm.weight"
    return {
        item: {key.replace("norm.weight", gain): value for key, value in state.items()}
        for item, state in items.items()
    }


@pytest.mark.parametrize("kind", ["pythia", "pythia zero", "sequential", "llama zero", "old llama"])
def test_gpt_neox(megalith, run, kind):
    parallel = kind.startswith("pythia")
    if "llama" in kind:
        model, settings = random_model("llama"), NEOX_LLAMA
    else:
        model = random_model("gpt_neox", use_parallel_residual=parallel)
        settings = {"rotary-pct": 0.5, "gpt-j-residual": parallel}
    folder = run / "global_step30"
    args = {"num_attention_heads": HEADS, "model_parallel_size": 2, "seq_length": 16}
    top = {"args": args, "iteration": 30, "global_samples": 240}
    if kind == "sequential":
        for rank in range(2):
            items = neox_items(model, rank, False).items()
            module = {f"sequential.{i}.{k}": v for i, state in items for k, v in state.items()}
            save({**top, "module": module}, folder / f"mp_rank_{rank:02}_model_states.pt")
    else:
        old, zero = kind == "old llama", kind.endswith("zero")
        save_pipeline(folder, lambda rank: neox_items(model, rank, old), top, 2, zero=zero)
    assert "global_step30/configs" in megalith.error("convert", "--load", "run", "--save", "hf")
    (folder / "configs").mkdir()
    (folder / "configs/model.yml").write_text(json.dumps(NEOX | settings))
    report = assert_loads_as(megalith, model)
    assert (report["iteration"], report["consumed_samples"]) == (30, 240)

    # With its own file the run goes on, from the sample that GPT-NeoX would take next.
    job = ["train", folder / "configs/model.yml", "--load", "run", "--mock-data", "--seq-length", 8]
    job += ["--tensor-model-parallel-size", 1, "--pipeline-model-parallel-size", 1]
    job += ["--global-batch-size", 2, "--train-iters", 31]
    if not kind.endswith("zero"):
        assert "--no-load-optim" in megalith.error(*job)
    log = megalith(*job, "--no-load-optim").stderr
    assert "goes on from sample 60 " in log
    assert "seq_length 8 in place of 16" in log
    if kind == "llama zero":
        assert_moments_follow_their_weights(megalith, "--load", "run", iteration=30, steps=3)


@pytest.mark.parametrize(
    ("family", "stage"), [("gpt2", 1), ("llama", 2), ("gpt2", 3), ("llama", 3)]
)
def test_a_trainers_zero_shards_give_fp32_weights(megalith, run, family, stage):
    model, dp, folder = random_model(family), 7, run / "global_step4"
    model.config.save_pretrained(run)
    trained = dict(model.named_parameters())
    frozen = dict([trained.popitem()]) if stage == 3 else {}
    state = {"param_shapes": save_zero(folder, trained, stage, dp), "global_steps": 4}
    if stage < 3:
        save(
            {**state, "module": rounded(model.state_dict())}, folder / "mp_rank_00_model_states.pt"
        )
    for rank in range(dp) if stage == 3 else []:
        state["module"] = {key: torch.empty(0) for key in model.state_dict()}
        state["frozen_param_shapes"] = {key: value.shape for key, value in frozen.items()}
        state["frozen_param_fragments"] = {
            key: torch.cat([value.flatten(), torch.zeros(-value.numel() % dp)]).chunk(dp)[rank]
            for key, value in frozen.items()
        }
        save(state, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    (run / "latest").write_text("global_step4")
    assert "fp32 weights from 7 ZeRO shards" in assert_loads_as(megalith, model)["format"]

    lost = folder / "zero_pp_rank_5_mp_rank_00_optim_states.pt"
    lost.unlink()
    assert lost.name in megalith.error("convert", "--load", folder, "--save", "again")


@pytest.mark.parametrize("zipped", [True, False])
def test_the_file_that_we_flag_does_run_code_in_torch(megalith, zipped):
    marker = megalith.folder / "marker"

    class Touch:
        def __reduce__(self):
            return open, (str(marker), "w")

    path = megalith.folder / "trap.pt"
    save({"w": torch.ones(2), "x": Touch()}, path, _use_new_zipfile_serialization=zipped)
    report = megalith.json("inspect", path, status=3)
    assert [entry["name"] for entry in report["globals"] if entry["could_run_code"]] == ["io.open"]
    assert not marker.exists()
    torch.load(path, weights_only=False)["x"].close()
    assert marker.exists()


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"num_attention_heads": 2}),
        ("gpt_neox", {"rope_parameters": None, "rotary_emb_base": 50, "rope_theta": 900}),
        ("gpt_neox", {"rope_parameters": None, "rope_theta": 9, "partial_rotary_factor": 1.0}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}),
        (
            "llama",
            {
                "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 20},
                "original_max_position_embeddings": 8,
            },
        ),
    ],
)
def test_a_setting_given_twice_is_settled_as_in_transformers(megalith, run, family, changes):
    random_model(family).save_pretrained(run)
    edit_json(run / "config.json", lambda config: config.update(changes))
    (megalith.folder / "ids.jsonl").write_text(json.dumps({"input_ids": TOKENS[0].tolist()}))
    found = megalith.json("eval", "--load", "run", "--data-path", "ids.jsonl")["loss"]
    assert found == pytest.approx(open_model(run)(TOKENS, labels=TOKENS).loss.item(), abs=ROUNDING)
