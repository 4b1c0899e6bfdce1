"""The commands other than `train`. Each returns what the program prints with --json."""

import atexit
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from megalith._program import Json, Process


def run(command: str, flags: Mapping[str, object]) -> list[Json]:
    with contextlib.closing(Process(command, flags)) as process:
        while process.poll():
            pass
        process.check()
        return process.output()


def plan(**flags: object) -> Json:
    """What a training job needs on each rank, and with `device_memory` the layouts that fit."""
    return run("plan", flags)[0]


def evaluate(**flags: object) -> Json:
    """A model's scores. `data_path` may be rows, and `reward` a function."""
    return run("eval", flags)[0]


def convert(**flags: object) -> Json:
    """Writes a model in another format, such as GGUF."""
    return run("convert", flags)[0]


def generate(prompts: Iterable[Any] | None = None, **flags: object) -> list[Json]:
    """One result for each prompt. A prompt is a text, a list of messages or a row."""
    if hasattr(prompts, "iterrows"):
        flags["prompt_file"] = prompts
    elif prompts is not None:
        is_one_chat = isinstance(prompts, list) and prompts and all(map(is_message, prompts))
        is_one = is_one_chat or isinstance(prompts, str | Mapping)
        flags["prompt_file"] = map(as_row, [prompts] if is_one else prompts)
    return run("generate", flags)


def is_message(item: object) -> bool:
    return isinstance(item, Mapping) and {"role", "content"} <= item.keys()


def as_row(prompt: object) -> object:
    return {"messages": prompt} if isinstance(prompt, list) else prompt


class Server:
    """A running `megalith serve`. An OpenAI client takes its `url` and `model`."""

    def __init__(self, flags: Mapping[str, object], api_key: str | None) -> None:
        self._process = Process("serve", flags, {"MEGALITH_API_KEY": api_key} if api_key else {})
        try:
            while not self._process.output():
                if not self._process.poll():
                    self._process.check()
        except BaseException:
            self.close()
            raise
        self.url: str = self._process.output()[0]["url"]
        self.model: str = self._process.output()[0]["model"]

    def close(self) -> None:
        self._process.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(*, api_key: str | None = None, **flags: object) -> Server:
    """Starts a server, and returns when it is ready. It ends when it is closed, or with Python."""
    server = Server(flags, api_key)
    atexit.register(server.close)
    return server
