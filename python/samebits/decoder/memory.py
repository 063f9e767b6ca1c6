"""How much memory a cache may take."""

import re
from pathlib import Path

import torch

_GIB = 1 << 30


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _free_on_host()
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats(device)
    reserved, active, split = (
        stats.get(f"{kind}_bytes.all.current", 0) for kind in ("reserved", "active", "inactive_split")
    )
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total) - reserved
    # torch gives back the segments that it holds unused, but not a gap inside a segment.
    return int(min(free, allowed) + reserved - active - split)


def share_for_cache(device: torch.device, free: int) -> int:
    """A GPU keeps room for a round's activations and graphs. The host's memory has other users too."""
    return int(0.9 * (free - min(2 * _GIB, free // 2))) if device.type == "cuda" else free // 2


def _free_on_host() -> int:
    [kilobytes] = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    group = Path("/sys/fs/cgroup/memory.max")  # a container's limit, or "max"
    limit = group.read_text().strip() if group.is_file() else ""
    return min(int(kilobytes) << 10, int(limit)) if limit.isdecimal() else int(kilobytes) << 10
