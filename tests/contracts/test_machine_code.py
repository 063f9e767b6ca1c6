"""Instructions that nvcc 13.0 has made of correct source, and that are wrong or slow."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import samebits

WRONG = {
    "an asynchronous copy whose L2 policy is in an odd register pair, which faults": r"LDGSTS.*desc\[UR\d*[13579]\]",
    "a 16-bit float converted to an integer, where its low byte was asked for": r"F2I\.U8\.B?F16",
}


def tool(name):
    package = importlib.metadata.distribution(f"nvidia-cuda-{name}")
    return next(Path(package.locate_file(file)) for file in package.files if file.name == name)


def machine_code(path):
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    command = [tool("cuobjdump"), "-sass", path]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.skipif(not samebits.built_architectures(), reason="samebits was built without CUDA")
def test_the_library_holds_no_known_miscompilation():
    code = machine_code(Path(samebits.__file__).with_name("libsamebits.so"))
    assert re.search(r"LDGSTS.*\[R\d+", code), "the listing's form has changed"
    for what, pattern in WRONG.items():
        assert not re.findall(pattern, code), what


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
@pytest.mark.parametrize("virtual", ["compute_120", "compute_90"], ids=["built for it", "from Hopper's PTX"])
def test_a_tma_copy_makes_no_call_into_the_driver_on_sm120(tmp_path, virtual):
    if "sm_120" not in subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True).stdout:
        pytest.skip("this nvcc does not know SM120")
    options = ["-std=c++17", "-cubin", f"-gencode=arch={virtual},code=sm_120", "-Icsrc", "-Icsrc/include"]
    command = ["nvcc", *options, "tests/cpp/copy_probe.cu", "-o", tmp_path / "probe.cubin"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    code = machine_code(tmp_path / "probe.cubin")
    assert "UTMALDG" in code
    assert "CALL" not in code
