"""What this build holds, and what the planners know about a device."""

import torch

from samebits import _host
from samebits._host import DeviceFacts

DeviceLike = torch.device | str | None


def built_architectures() -> list[str]:
    """The CUDA architectures in this build, such as `["8.0", "9.0+PTX"]`. Empty for a CPU-only build."""
    return _host.built_architectures().split()


def cpu_isa() -> str:
    """The instruction set that the CPU kernels use."""
    return _host.cpu_isa()


def cpu_isas() -> list[str]:
    """Every instruction set that `SAMEBITS_CPU_ISA` may name on this processor, from the oldest."""
    return _host.cpu_isas()


def resolve_device(device: DeviceLike) -> torch.device:
    """The CPU or one numbered GPU. `None` is the current GPU if torch sees one and this build has CUDA."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() and built_architectures() else "cpu"
    try:
        resolved = torch.device(device)
    except RuntimeError:
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device needs to be cpu, cuda or cuda:N, got {device}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {resolved} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def device_facts(device: DeviceLike | DeviceFacts = None) -> DeviceFacts:
    """The facts of a device that is present. To plan for one that is not, construct `DeviceFacts` yourself."""
    if isinstance(device, DeviceFacts):
        return device
    resolved = resolve_device(device)
    return _host.cuda_facts(resolved.index) if resolved.type == "cuda" else _host.cpu_facts()


def require_supported(device: torch.device) -> None:
    """Raises the error that the first op on this device would raise."""
    if reason := _host.why_unsupported(device_facts(device)):
        raise RuntimeError(reason)
