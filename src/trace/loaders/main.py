"""The loaders that run on the user's interpreter: main.py LOADER [--NAME=VALUE]..."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from stages import end_stage, report


def describe(value: Any) -> None:
    extra: dict[str, object] = {"object_type": str(type(value))}
    if hasattr(value, "shape"):
        extra["shape"] = list(value.shape)
    if isinstance(value, (dict, list, tuple, set, str, bytes)):
        extra["length"] = len(value)
    else:
        extra["object_attributes"] = [name for name in dir(value) if name[0] != "_"][:100]
    report(extra=extra)


def load_pickle(args: dict[str, str]) -> None:
    import pickle
    from importlib.util import find_spec

    with open(args["pickle"], "rb") as file:
        # What these do as they are imported is not the sample's doing.
        start = file.read(1 << 20)
        for library in ("numpy", "scipy", "pandas", "sklearn", "torch"):
            if library.encode() in start and find_spec(library):
                importlib.import_module(library)
        end_stage("after_imports")
        file.seek(0)
        value = pickle.load(file)
    describe(value)
    end_stage("after_load")


def load_pytorch(args: dict[str, str]) -> None:
    import torch

    end_stage("after_imports")
    value = torch.load(args["pytorch"], map_location="cpu", weights_only=False)
    describe(value)
    end_stage("after_load")


def load_transformers(args: dict[str, str]) -> None:
    import torch
    import transformers

    # Its modules load when they are first used, and these look at the machine.
    for name in ("AutoConfig", "AutoTokenizer", "AutoModel", "PreTrainedModel"):
        getattr(transformers, name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    end_stage("after_imports")

    library: Any = transformers
    folder = args["model"]
    tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    end_stage("after_tokenizer_loaded")
    ids = tokenizer(args["input"], return_tensors="pt").input_ids.to(device)
    end_stage("after_tokenization")

    # A user may ask for any of the classes that it ships, so all are imported.
    config = library.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    shipped = {
        k: v for k, v in getattr(config, "auto_map", {}).items() if k.startswith("AutoModel")
    }
    for reference in shipped.values():
        library.dynamic_module_utils.get_class_from_dynamic_module(reference, folder)
    usual = "AutoModelForCausalLM"
    factory = getattr(library, usual if usual in shipped else min(shipped, default="AutoModel"))
    model = factory.from_pretrained(folder, config=config, trust_remote_code=True).to(device)
    report(extra={"parameters": sum(p.numel() for p in model.parameters()), "device": device})
    end_stage("after_model_loaded")

    inputs = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    with torch.no_grad():
        model(input_ids=ids, **inputs)
    end_stage("after_model_inference")


def run_script(args: dict[str, str]) -> None:
    import runpy

    sys.argv = [args["script"]]
    sys.path[0] = os.path.dirname(args["script"])
    try:
        runpy.run_path(args["script"], run_name="__main__")
    finally:
        end_stage("after_execution")


def install_package(args: dict[str, str]) -> None:
    import shutil
    import site
    import subprocess
    from importlib.metadata import distributions

    package, target = args["package"], "/tmp/site"
    if os.path.isdir(package):  # A build writes beside its sources.
        package = shutil.copytree(package, "/tmp/source", symlinks=True)
    index = ["--index-url", args["index-url"]] if "index-url" in args else []
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, *index, "--target", target, "--", package], check=True)
    end_stage("after_installation")

    sys.path.insert(0, target)
    site.addsitedir(target)  # As a real start would, this runs the .pth files.
    installed = list(distributions(path=[target]))
    asked = [each for each in installed if each.read_text("REQUESTED") is not None]
    files = [file for each in asked or installed for file in each.files or ()]
    tops = {file.parts[0].split(".")[0] for file in files if file.suffix in (".py", ".so")}
    report(extra={"installed": {each.metadata["Name"]: each.version for each in installed}})
    for name in sorted(filter(str.isidentifier, tops)):
        importlib.import_module(name)
    end_stage("after_import")


LOADERS = {
    "pickle": load_pickle,
    "pip": install_package,
    "python": run_script,
    "pytorch": load_pytorch,
    "transformers": load_transformers,
}


def main() -> None:
    loader = sys.argv[1]
    try:
        LOADERS[loader](
            {name[2:]: value for name, _, value in (w.partition("=") for w in sys.argv[2:])}
        )
    except Exception as error:
        hint = ""
        if isinstance(error, ImportError):
            hint = "; --python names the interpreter, and --volume shows a folder of modules"
        report(errors={loader: f"{type(error).__name__}: {error}{hint}"})
        raise


if __name__ == "__main__":
    main()
