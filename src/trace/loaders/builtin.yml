# The loaders that come with the program. docs/tracing.md explains the fields.

megatron:
  description: Loads a Megatron checkpoint on our own engine and generates, with DMC if it has it.
  command: ["{megalith}", trace-load, generate]
  args:
    - {name: model, kind: model, description: "The checkpoint: model_optim_rng.pt, or its folder."}
    - {name: size, required: false, description: "What the file must come to, such as 7B."}
    - {name: input, default: This is an example prompt., description: The prompt.}
    - &tokenizer
      {name: tokenizer, kind: model, required: false, description: By default it is found near the model.}
    - {name: dmc, kind: switch, description: Uses DMC though the file does not call for it.}
    - {name: no-dmc, kind: switch, description: Does not use DMC.}
  stages: &generation [tokenizer_loaded, model_loaded, inference_complete]
  gpu: true
  examples:
    - description: "A Llama 2 checkpoint:"
      command: megalith trace --loader megatron --model model_optim_rng.pt --size 7B

automodel:
  description: Loads a Hugging Face model and generates, on our own engine if that knows it.
  command: ["{megalith}", trace-load, generate]
  args: &model_args
    - {name: model, kind: model, description: "A folder, or a Hugging Face name."}
    - {name: input, default: This is an example sentence., description: The prompt.}
    - {name: low-memory, kind: switch, description: "No effect: weights are mapped anyway."}
  stages: [after_tokenizer_loaded, after_model_loaded, after_model_inference]
  gpu: true
  fallback: transformers
  examples:
    - description: "A downloaded folder:"
      command: megalith trace --loader automodel --model downloads/model

transformers:
  description: Loads a model with transformers, runs the code that it ships, and makes one pass.
  command: ["{python}", /loader/main.py, transformers]
  args: *model_args
  stages: [after_imports, after_tokenizer_loaded, after_tokenization, after_model_loaded, after_model_inference]
  untouched: [after_imports]
  gpu: true
  examples:
    - description: "With the interpreter that has transformers:"
      command: megalith trace --loader transformers --python venv/bin/python --model downloads/model

lora:
  description: Loads a PEFT adapter with its base on our own engine, and generates.
  command: ["{megalith}", trace-load, generate]
  args:
    - {name: adapter, kind: model, description: The adapter's folder.}
    - {name: base, kind: model, required: false, description: "By default the one that it names, if that is here."}
    - {name: input, default: This is an example sentence., description: The prompt.}
    - *tokenizer
  stages: [after_tokenizer_loaded, after_adapter_loaded, after_model_inference]
  gpu: true
  examples:
    - description: "An adapter, and a base to download:"
      command: megalith trace --loader lora --adapter downloads/adapter --base openai-community/gpt2

safetensors:
  description: Checks a safetensors file's header, types and offsets on our own engine.
  command: ["{megalith}", trace-load, tensors]
  args:
    - {name: safetensors, kind: weights, description: The file.}
  stages: [after_load]
  examples:
    - description: "One file:"
      command: megalith trace --loader safetensors --safetensors model.safetensors

pickle:
  description: Runs pickle.load on a file.
  command: ["{python}", /loader/main.py, pickle]
  args:
    - {name: pickle, kind: weights, description: The file.}
  stages: [after_imports, after_load]
  untouched: [after_imports]
  gpu: true
  examples:
    - description: "A pickle:"
      command: megalith trace --loader pickle --pickle data.pkl

pytorch:
  description: Runs torch.load on a file, with weights_only off.
  command: ["{python}", /loader/main.py, pytorch]
  args:
    - {name: pytorch, kind: weights, description: The file.}
  stages: [after_imports, after_load]
  untouched: [after_imports]
  gpu: true
  examples:
    - description: "With the interpreter that has torch:"
      command: megalith trace --loader pytorch --python venv/bin/python --pytorch model.pt

python:
  description: Runs a Python script.
  command: ["{python}", /loader/main.py, python]
  args:
    - {name: script, volume: true, description: The script.}
  stages: [after_execution]
  program: true
  examples:
    - description: "A script:"
      command: megalith trace --loader python --script setup_env.py

pip:
  description: Installs a Python package, and imports it.
  command: ["{python}", /loader/main.py, pip]
  args:
    - {name: package, kind: package, description: "A name, a wheel or a folder."}
    - {name: index-url, required: false, description: An index in PyPI's place.}
  stages: [after_installation, after_import]
  online: [after_installation]
  network: true
  program: true
  examples:
    - description: "A package from PyPI:"
      command: megalith trace --loader pip --package requests

js:
  description: Runs a script with Node.js.
  command: [node, "{script}"]
  args:
    - {name: script, volume: true, description: The script.}
  program: true
  examples:
    - description: "A script:"
      command: megalith trace --loader js --script index.js

npm:
  description: Installs a Node.js package, and requires it.
  command: [node, /loader/npm.js]
  args:
    - {name: package, kind: package, description: "A name, an archive or a folder."}
    - {name: registry, required: false, description: A registry in npm's place.}
  stages: [after_installation, after_require]
  online: [after_installation]
  network: true
  program: true
  examples:
    - description: "A package from npm:"
      command: megalith trace --loader npm --package left-pad

elf:
  description: Runs an executable.
  command: ["{elf}"]
  args:
    - {name: elf, kind: executable, description: The executable.}
  program: true
  examples:
    - description: "With arguments, use `megalith trace -- COMMAND`:"
      command: megalith trace --loader elf --elf ./download
