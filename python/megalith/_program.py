"""One run of the program: its command line, its output and its errors."""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megalith._data import DATA_FLAGS, save_rows
from megalith._rewards import RewardServer

Json = dict[str, Any]

POLL_SECONDS = 0.05
RECORD_START = '{"program":"megalith"'
OWN_FILES = re.compile(r"(\S+/[0-9a-f]{32}\.jsonl, line )|\S+/keywords:\d+: ")
REPEATED_FLAGS = {"config", "reward", "stop"}


class MegalithError(RuntimeError):
    """The program failed, or refused its input.

    `kind` is a cause from the troubleshooting page, or None. `status` is the exit status, and
    `rank` the rank at fault, or None.
    """

    def __init__(
        self, message: str, kind: str | None = None, status: int = 1, rank: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind, self.status, self.rank = kind, status, rank


def program_path() -> str:
    return os.environ.get("MEGALITH", str(Path(__file__).parent / "bin" / "megalith"))


def to_stderr(line: str) -> None:
    sys.stderr.write(line)


def end_with_parent() -> Callable[[], object] | None:
    """Linux ties this to the thread that starts the child, so only the main thread asks for it."""
    set_parent_death_signal, prctl = 1, ctypes.CDLL(None).prctl
    is_main = threading.current_thread() is threading.main_thread()
    return (lambda: prctl(set_parent_death_signal, int(signal.SIGTERM))) if is_main else None


def words_of(name: str, value: object) -> list[str]:
    """True gives a switch, and False or None leave the flag out."""
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        return [f"{flag}={json.dumps(value)}"]
    if not isinstance(value, list | tuple):
        return [f"{flag}={value}"]
    values = [str(item) for item in value]
    if name in REPEATED_FLAGS:
        return [f"{flag}={item}" for item in values]
    if name in ("split", "prompt_tokens", "phase_transition_iterations"):
        return [f"{flag}={','.join(values)}"]
    return [flag, *values] if values else []


class Process:
    """The running program. Its output goes to files, so it never waits for Python to read."""

    def __init__(self, command: str, flags: Mapping[str, object], env: Mapping[str, str] = {}):
        self._error: MegalithError | None = None
        self._pending = b""
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._rewards = stack.enter_context(contextlib.closing(RewardServer(self.folder)))
            self._output = self.folder / "output"
            words = [program_path(), command, "--json", *self._words(command, flags)]
            with self._output.open("wb") as output, (self.folder / "log").open("wb") as log:
                self._log = stack.enter_context((self.folder / "log").open("rb"))
                self._process = subprocess.Popen(
                    words,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=log,
                    # A server outlives the interrupt of some other cell, but not Python itself.
                    start_new_session=command == "serve",
                    preexec_fn=end_with_parent() if command == "serve" else None,
                    env={**os.environ, **self._rewards.environment, **env},
                )
            self._stack = stack.pop_all()

    def _words(self, command: str, flags: Mapping[str, object]) -> Iterator[str]:
        for name, value in flags.items():
            if name == "reward" and value is not None:
                yield from words_of(name, self._rewards.commands_for(value))
                # A function also waits for the callbacks and the trackers, which may be slow.
                if self._rewards.sockets and "reward_timeout" not in flags:
                    yield "--reward-timeout=1e6"
            elif name in DATA_FLAGS:
                # A checkpoint names its data, so a training run's must outlive it.
                folder = None if command == "train" else self.folder
                for flag, paths in save_rows(name, value, folder).items():
                    yield from words_of(flag, paths)
            else:
                yield from words_of(name, value)
        # As the last job file, these override the others, and the program checks their names.
        if turned_off := [name for name, value in flags.items() if value is False]:
            (self.folder / "keywords").write_text(json.dumps(dict.fromkeys(turned_off)))
            yield f"--config={self.folder / 'keywords'}"

    def poll(self, show: Callable[[str], object] = to_stderr) -> bool:
        """Waits a moment, scores any completions and passes on the log. False once it has ended."""
        ready, _, _ = select.select(self._rewards.sockets, [], [], POLL_SECONDS)
        self._rewards.serve(ready)
        is_running = self._process.poll() is None
        *lines, self._pending = (self._pending + self._log.read()).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            if not line.startswith(RECORD_START):
                show(line + "\n")
            elif (record := json.loads(line))["level"] == "error":
                # The caller gave rows and keywords, and knows nothing of our files.
                message = OWN_FILES.sub(lambda found: "row " if found[1] else "", record["message"])
                self._error = MegalithError(
                    self._rewards.failure or message,
                    record["kind"],
                    record["status"],
                    record["rank"],
                )
        return is_running

    def output(self) -> list[Json]:
        return [json.loads(line) for line in self._output.read_bytes().split(b"\n")[:-1]]

    def check(self, was_stopped: bool = False) -> None:
        """Raises the error that it ended with, if any."""
        status = self._process.returncode
        if status == 0 or (was_stopped and status in (-signal.SIGTERM, 128 + signal.SIGTERM)):
            return
        if self._error:
            raise self._error from self._rewards.error
        number = -status if status < 0 else status - 128
        ending = f"signal {number}" if number > 0 else f"status {status}"
        raise MegalithError(f"the program ended with {ending}; its log is above", status=status)

    def stop(self, show: Callable[[str], object] = to_stderr) -> None:
        """Lets it save and end. A further interrupt kills it."""
        self._process.terminate()
        try:
            while self.poll(show):
                pass
        finally:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        with self._stack:
            if self._process.returncode is None:
                self.stop()
