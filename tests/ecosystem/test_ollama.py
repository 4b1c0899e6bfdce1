"""A real Ollama, which must give the model the prompt that we would."""

import json
import os
import subprocess
import urllib.request

import pytest
from support.jobs import free_port, starter, wait_until
from support.published import SMOL
from support.serving import serving


def test_ollama_chats_as_we_do(megalith):
    if "MEGALITH_OLLAMA" not in os.environ:
        pytest.skip("there is no micromamba to install Ollama with")
    megalith("convert", "--load", SMOL, "--save", "my model.gguf", "--fp16")
    program, address = os.environ["MEGALITH_OLLAMA"] + "/ollama", f"127.0.0.1:{free_port()}"
    env = {"OLLAMA_HOST": address, "HOME": str(megalith.folder), "OLLAMA_NO_CLOUD": "1"}
    turns = [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Hello."),
        ("user", "What is the capital of Peru?"),
    ]
    chat = [{"role": role, "content": content} for role, content in turns]
    with starter(megalith.folder) as start, serving(megalith, "--load", SMOL) as server:
        ollama = start([program, "serve"], env)
        wait_until(lambda: "Listening" in ollama.log)
        subprocess.run(
            [program, "create", "mine", "-f", "my model.Modelfile"],
            env=os.environ | env,
            check=True,
        )
        for messages in (chat, chat[-1:]):
            body = {
                "model": "mine",
                "messages": messages,
                "stream": False,
                "options": {"temperature": 0, "num_predict": 12},
            }
            theirs = json.load(
                urllib.request.urlopen(f"http://{address}/api/chat", json.dumps(body).encode())
            )
            ours = server.chat(messages=messages, max_tokens=12)
            assert theirs["prompt_eval_count"] == ours["usage"]["prompt_tokens"]
            assert theirs["message"]["content"] == ours["choices"][0]["message"]["content"]
        ollama.process.terminate()
        ollama.process.wait()
