"""What nvcc made of our kernels, as NVIDIA's cuobjdump reads it. No GPU is needed."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from conftest import Megalith
from support.runs import beside

MODULE = beside(Megalith(None), "libmegalith_cuda.so")
TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")

pytestmark = pytest.mark.skipif(not MODULE.exists(), reason="there was no nvcc to build the module")


def output_of(*command: object, text: str | None = None) -> str:
    env = {**os.environ, "PATH": f"{TOOLS}:{os.environ['PATH']}"}  # cuobjdump runs nvdisasm.
    return subprocess.check_output(list(map(str, command)), input=text, text=True, env=env)


def by_kernel(option: str) -> list[tuple[str, str]]:
    """Each kernel's name and its part of the listing, once for each architecture."""
    parts = re.split(r"Function :? ?(\w+):?\n", output_of("cuobjdump", option, MODULE))
    names = output_of("c++filt", text="\n".join(parts[1::2])).splitlines()
    return list(zip(names, parts[2::2], strict=True))


@pytest.fixture(scope="module")
def code():
    return by_kernel("-sass")


def test_no_kernel_has_a_stack():
    usage = by_kernel("-res-usage")
    assert len(usage) > 100
    assert [name for name, numbers in usage if "STACK:0 " not in numbers] == []


def test_no_kernel_has_a_floating_point_atomic(code):
    assert [
        name for name, text in code if re.search(r"\b(RED|ATOM)\w*\.\S*F(16|32|64)", text)
    ] == []


STREAMING = """activation adamw cast dropout_add gather head_norm
    head_norm_backward norm norm_backward rotary scatter_add"""


@pytest.mark.parametrize(
    ("kernel", "instruction"),
    [(kernel, each) for kernel in STREAMING.split() for each in ("LDG", "STG")]
    + [("fill", "STG"), ("cross_entropy", "STG"), ("sum_bands", "LDG"), ("sum_blocks", "LDG")],
)
def test_aligned_rows_move_128_bits_at_a_time(code, kernel, instruction):
    """Eight values take four narrow accesses at least. Fewer are for ids and statistics."""
    aligned = [
        (name, text) for name, text in code if f"::{kernel}<" in name and "false" not in name
    ]
    assert aligned
    for name, text in aligned:
        accesses = re.findall(rf"\b{instruction}\.\S+", text)
        narrow = [access for access in accesses if not re.search(r"\.(128|256)", access)]
        # Its loop over rows may be unrolled, and each row has two statistics to its two parts.
        most = len(accesses) // 2 if kernel == "sum_bands" else 3
        assert len(narrow) <= most and len(narrow) < len(accesses), (name, accesses)


def test_the_module_looks_for_libraries_only_in_absolute_folders():
    """An empty entry would be the current folder."""
    for path in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", output_of("readelf", "-d", MODULE)):
        assert all(folder.startswith(("/", "$ORIGIN/")) for folder in path.split(":")), path
