"""Runs the build that CMakeLists.txt describes. The package's metadata is in pyproject.toml."""

import importlib.metadata
import os
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_torch() -> Path | None:
    """The folder of an installed torch, 2.10 or later.

    An isolated build hides the target environment from imports. Looking there anyway saves downloading a second torch
    of several gigabytes for its headers; through the stable ABI, any version's will do.
    """
    folders = [*sys.path, sysconfig.get_path("platlib"), site.getusersitepackages()]
    for distribution in importlib.metadata.distributions(name="torch", path=folders):
        if tuple(int(part) for part in distribution.version.split(".")[:2]) >= (2, 10):
            return Path(str(distribution.locate_file("torch")))
    return None


class CMakeBuild(build_ext):  # type: ignore[misc, unused-ignore]  # setuptools may come without types
    """Builds with CMake and Ninja, and installs the libraries beside the package's modules."""

    def run(self) -> None:
        import pybind11

        torch = find_torch()
        if torch is None:
            raise SystemExit("building samebits needs torch 2.10 or later: install it first, or use build isolation")
        # An editable install keeps its objects, so that the next one rebuilds only what changed.
        build = ROOT / "build" / "editable" if self.editable_mode else Path(self.build_temp).resolve()
        package = Path(self.get_ext_fullpath("samebits._host")).resolve().parent
        definitions = {
            "SAMEBITS_TORCH_DIR": torch,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "Python_EXECUTABLE": sys.executable,
        }
        # An isolated build's ninja is gone by the next build, so a cached path to it must not be trusted.
        configure = ["-UCMAKE_MAKE_PROGRAM", *(f"-D{name}={value}" for name, value in definitions.items())]
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        for arguments in (
            ["-S", str(ROOT), "-B", str(build), "-G", "Ninja", *configure],
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--prefix", str(package), "--strip"],
        ):
            subprocess.run(["cmake", *arguments], check=True, env={**os.environ, "PATH": path})


setup(
    ext_modules=[Extension("samebits._host", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if find_torch() else ["torch>=2.10"],
)
