"""The tutorial, on the real model."""

import os
import subprocess
import sys
from pathlib import Path

from support.published import SMOL, published_tokenizer
from support.runs import ROOT


def test_the_tutorial_does_what_it_says(megalith):
    published_tokenizer(SMOL)
    folders = [Path(megalith.program).parent, Path(sys.executable).parent, os.environ["PATH"]]
    command = [sys.executable, ROOT / "scripts/run_tutorial.py", ROOT / "docs/tutorial.md"]
    env = {**os.environ, "PATH": ":".join(map(str, folders))}
    subprocess.run(command, cwd=megalith.folder, env=env, check=True)
