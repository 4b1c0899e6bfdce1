"""A reward program that hands its requests to a function in the Python that started the run."""

import os
import socket
import sys
import threading
from collections.abc import Callable


def pass_on(read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
    try:
        while piece := read(1 << 16):
            write(piece)
    finally:
        os._exit(0)


def to_output(piece: bytes) -> None:
    sys.stdout.buffer.write(piece)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    if "MEGALITH_REWARD_SOCKETS" not in os.environ:
        sys.exit("this reward is a Python function; resume the run with megalith.train(reward=...)")
    connection = socket.socket(socket.AF_UNIX)
    os.chdir(os.environ["MEGALITH_REWARD_SOCKETS"])
    connection.connect(sys.argv[1])
    threading.Thread(target=pass_on, args=(connection.recv, to_output)).start()
    pass_on(lambda size: os.read(0, size), connection.sendall)
