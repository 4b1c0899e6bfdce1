"""The program, laid out as pip installs it, finds NVIDIA's wheels with no variable set."""

import re
import shutil
import subprocess
from pathlib import Path

import nvidia
import pytest
from e2e.train.test_devices import DRIVER, RUN
from support.runs import beside


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="a real GPU is here")
def test_the_module_loads_with_pips_libraries(megalith, tmp_path):
    module = beside(megalith, "libmegalith_cuda.so")
    if not module.exists():
        pytest.skip("this build has no CUDA module")
    site = tmp_path / "site-packages"
    for folder in ("bin", "lib"):
        (site / "megalith" / folder).mkdir(parents=True)
    shutil.copy(module, site / "megalith/lib")
    megalith.program = shutil.copy(megalith.program, site / "megalith/bin")
    (site / "nvidia").symlink_to(nvidia.__path__[0])
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)

    env = {"LD_LIBRARY_PATH": str(tmp_path), "DRIVER_STATUS": "0", "DRIVER_VERSION": "13000"}
    log = megalith(*RUN, env=env | {"LD_DEBUG": "files"}, status=2).stderr
    loaded = set(re.findall(r"calling init: (\S+)", log))
    for name in (
        "cu13/lib/libcublasLt.so.13",
        "cu13/lib/libnvrtc.so.13",
        "cudnn/lib/libcudnn.so.9",
    ):
        assert f"{site}/nvidia/{name}" in loaded
    assert f"{site}/megalith/lib/libmegalith_cuda.so" in loaded
    assert "does not load" not in log  # Only the stand-in for the driver stops it.
