"""Megalith from Python. Each function runs the program, with its keywords as the flags."""

from megalith._commands import Server, convert, evaluate, generate, plan, serve
from megalith._program import MegalithError
from megalith._training import StopTraining, Training, train

__all__ = [
    "MegalithError",
    "Server",
    "StopTraining",
    "Training",
    "convert",
    "evaluate",
    "generate",
    "plan",
    "serve",
    "train",
]
