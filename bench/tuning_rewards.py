"""The rewards of bench/tuning.py. Run with a reward's name, this is a program for --reward."""

import json
import re
import sys
from collections.abc import Callable


def final_number(completion: str, answer: str) -> float:
    return float(re.findall(r"\d+", completion)[-1:] == [answer])


def digits(completion: str, _: str) -> float:
    """No group's rewards are all equal, so that Megalith can skip no backward pass."""
    return (1 + sum(map(str.isdigit, completion))) / (1 + len(completion))


REWARDS: dict[str, Callable[[str, str], float]] = {"final-number": final_number, "digits": digits}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        reward = REWARDS[sys.argv[1]](request["completion"], request["row"]["answer"])
        print(json.dumps({"id": request["id"], "reward": reward}))
