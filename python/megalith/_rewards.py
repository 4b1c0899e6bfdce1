"""Python functions as rewards. They run in the caller's own thread, and are called as TRL's are."""

import asyncio
import inspect
import json
import math
import os
import shlex
import socket
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

RewardFunction = Callable[..., Any]


def score(function: RewardFunction, requests: list[dict[str, Any]]) -> list[float | None]:
    rows = [request["row"] for request in requests]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    prompts = columns.pop("prompt", None) or [request["prompt"] for request in requests]
    completions = [
        [{"role": "assistant", "content": request["completion"]}]
        if isinstance(prompt, list)
        else request["completion"]
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    ids = [request["completion_ids"] for request in requests]
    columns |= {"prompts": prompts, "completions": completions, "completion_ids": ids}
    given = function(**columns)
    if inspect.iscoroutine(given):  # A notebook's own thread is running an event loop already.
        with ThreadPoolExecutor(1) as pool:
            given = pool.submit(asyncio.run, given).result()
    rewards = [math.nan if reward is None else float(reward) for reward in given]
    if len(rewards) != len(requests):
        raise ValueError(
            f"{len(requests)} completions got {len(rewards)} rewards; give one to each"
        )
    return [None if math.isnan(reward) else reward for reward in rewards]


class RewardServer:
    """Each rank reaches a function through _relay.py and a socket in a private folder."""

    def __init__(self, folder: Path) -> None:
        self.environment = {"MEGALITH_REWARD_SOCKETS": str(folder)}
        self.error: Exception | None = None
        self.failure = ""  # The same in words.
        self._folder = folder
        self._functions: dict[socket.socket, RewardFunction] = {}
        self._received: dict[socket.socket, bytes] = {}  # Only connections are here.

    @property
    def sockets(self) -> list[socket.socket]:
        return list(self._functions)

    def commands_for(self, given: object) -> list[str]:
        rewards = given if isinstance(given, list | tuple) else [given]
        return [self._listen(reward) if callable(reward) else str(reward) for reward in rewards]

    def _listen(self, function: RewardFunction) -> str:
        name = str(len(self._functions))
        listener = socket.socket(socket.AF_UNIX)
        self._functions[listener] = function
        folder = os.open(self._folder, os.O_RDONLY)
        listener.bind(f"/proc/self/fd/{folder}/{name}")  # A socket's path has at most 107 bytes.
        os.close(folder)
        listener.listen()
        return shlex.join([sys.executable, "-I", str(Path(__file__).with_name("_relay.py")), name])

    def serve(self, ready: Iterable[socket.socket]) -> None:
        for each in ready:
            if each in self._received:
                self._answer(each)
            else:
                connection, _ = each.accept()
                self._functions[connection] = self._functions[each]
                self._received[connection] = b""

    def _answer(self, connection: socket.socket) -> None:
        try:
            piece = connection.recv(1 << 24)
            *lines, self._received[connection] = (self._received[connection] + piece).split(b"\n")
            requests = [json.loads(line) for line in lines]
            rewards = score(self._functions[connection], requests) if requests else []
            for request, reward in zip(requests, rewards, strict=True):
                connection.sendall(
                    json.dumps({"id": request["id"], "reward": reward}).encode() + b"\n"
                )
            if piece:
                return
        except Exception as error:
            if not self.error and not isinstance(error, BrokenPipeError | ConnectionResetError):
                name = getattr(self._functions[connection], "__name__", "function")
                self.error, self.failure = error, f"the reward {name} raised {error!r}"
        # The program then saves its work and fails.
        del self._functions[connection], self._received[connection]
        connection.close()

    def close(self) -> None:
        for each in self._functions:
            each.close()
