"""Describe this build and this machine, and say what to do if they do not fit."""

import argparse
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch

import samebits
from samebits import _host

_FORCE = "pip install --force-reinstall --no-deps ."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpu(index: int, architectures: list[str]) -> tuple[dict[str, str], str]:
    """A GPU that torch sees, and why our kernels cannot run there, if they cannot."""
    name, (major, minor) = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    gpu = {"device": f"cuda:{index}", "name": name, "architecture": f"{major}.{minor}"}
    if not architectures:
        return gpu, f"this build is CPU-only, so it cannot use {name}; put nvcc on the PATH and run `{_FORCE}`"
    try:
        return gpu, _host.why_unsupported(samebits.device_facts(gpu["device"]))
    except RuntimeError as error:
        return gpu, f"{error}; update the driver, or rebuild with an nvcc that is no newer than it"


def _notes(report: dict[str, Any]) -> list[str]:
    notes = []
    if report["architectures"] and not report["gpus"]:
        if report["versions"]["torch_cuda"] is None:
            notes.append("this torch has no CUDA; to use a GPU, install one that has. samebits needs no rebuild")
        else:
            notes.append("torch sees no GPU; if there is one, check the driver and CUDA_VISIBLE_DEVICES")
    if report["cpu_isa"] == "portable":
        notes.append("the portable CPU kernels are slow; the fast ones need AVX2, and SAMEBITS_CPU_ISA unset")
    if report["versions"]["transformers"] is None:
        notes.append("loading a model needs transformers: `pip install '.[hf]'`")
    return notes


def _describe() -> dict[str, Any]:
    architectures = samebits.built_architectures()
    gpus = [_gpu(index, architectures) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    problems = list(dict.fromkeys(problem for _, problem in gpus if problem))
    try:
        cpu_isa = samebits.cpu_isa()
    except RuntimeError as error:
        cpu_isa = None
        problems.append(str(error))
    report = {
        "versions": {
            "samebits": samebits.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torch_cuda": torch.version.cuda,
            "transformers": _installed_version("transformers"),
        },
        "order_version": samebits.ORDER_VERSION,
        "architectures": architectures,
        "gpus": [gpu for gpu, _ in gpus],
        "cpu_isa": cpu_isa,
        "cmake_prefix": str(Path(samebits.__file__).parent),
        "problems": problems,
    }
    return report | {"notes": _notes(report)}


def _lines(report: dict[str, Any]) -> list[tuple[str, str | None]]:
    gpus = [f"{gpu['device']}, {gpu['name']}, architecture {gpu['architecture']}" for gpu in report["gpus"]]
    return [
        *((name.replace("_cuda", "'s CUDA"), version) for name, version in report["versions"].items()),
        ("order of sums", f"version {report['order_version']}"),
        ("built for", " ".join(["CPU", *report["architectures"]])),
        *(("GPU", gpu) for gpu in gpus or ["none"]),
        ("CPU kernels", report["cpu_isa"]),
        ("CMake prefix", report["cmake_prefix"]),
        *(("problem", problem) for problem in report["problems"]),
        *(("note", note) for note in report["notes"]),
    ]


def run(arguments: argparse.Namespace) -> int:
    report = _describe()
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(f"{label:<14}{value or 'none'}" for label, value in _lines(report)))
    return 1 if report["problems"] else 0
