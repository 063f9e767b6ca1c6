"""The build reads TORCH_CUDA_ARCH_LIST as torch does."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "cmake" / "architectures.cmake"
CMAKE = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(CMAKE is None, reason="cmake is not installed")


def configure(wanted, folder, present=""):
    """The architectures and the warnings, on a machine whose nvidia-smi prints `present`."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{present}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    environment = os.environ | {"TORCH_CUDA_ARCH_LIST": wanted, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run([CMAKE, "-P", SCRIPT], env=environment, capture_output=True, text=True)
    built = re.search("Building CUDA kernels for (.*)", result.stdout)
    return built and built[1], " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("wanted", "built"),
    [("8.0;9.0a+PTX", "8.0 9.0+PTX"), ("Hopper", "9.0+PTX"), ("Ampere+Tegra", "8.7"), ("Blackwell+Tegra", "11.0")],
)
def test_numbers_and_names(tmp_path, wanted, built):
    assert configure(wanted, tmp_path) == (built, "")


@pytest.mark.parametrize("wanted", ["", "native"])
@pytest.mark.parametrize(("present", "built"), [("", "8.0 9.0+PTX"), ("8.9\n7.5\n8.9\n12.0", "8.9 12.0")])
def test_this_machines_gpus(tmp_path, wanted, present, built):
    assert configure(wanted, tmp_path, present) == (built, "")


def test_an_old_generation_is_skipped_with_a_warning(tmp_path):
    built, warning = configure("Turing;Ampere", tmp_path)
    assert built == "8.0 8.6+PTX"
    assert "Skipping architecture 7.5" in warning


@pytest.mark.parametrize(("wanted", "message"), [("Turing", "8.0 or later, got 7.5"), ("fast", "9.0+PTX, got fast")])
def test_a_list_with_nothing_to_build_is_refused(tmp_path, wanted, message):
    built, error = configure(wanted, tmp_path)
    assert built is None
    assert message in error
