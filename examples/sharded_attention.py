"""Shards one attention call over two processes with `torch.distributed`: by head, and by keys.

It runs on the CPU over gloo. On several GPUs, use nccl and give each process its own device; the rest stays.
"""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import samebits

PROCESSES = 2


def gather(part: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part)
    return parts


def own(whole: Tensor, dim: int) -> Tensor:
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def by_head(q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor) -> Tensor:
    """Each process has some KV heads and their query heads. No sum crosses processes, so the bits are unchanged."""
    return torch.cat(gather(samebits.attention(own(q, 1), own(k_cache, 1), own(v_cache, 1), seq_lens)), 1)


def by_keys(q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor) -> Tensor:
    """Each process has a run of slots. Joining the parts is another order of sums, so it agrees within rounding."""
    k_cache, v_cache, rows = own(k_cache, 2), own(v_cache, 2), q.shape[2]
    slots = k_cache.shape[2]
    # A draft can straddle two processes, so each row goes as a sequence of its own, with its own count of keys here.
    row_lens = (seq_lens[:, None] - rows + 1 + torch.arange(rows) - dist.get_rank() * slots).clamp(0, slots)
    out, lse = samebits.attention(
        q.transpose(1, 2).flatten(0, 1)[:, :, None], k_cache, v_cache, row_lens.flatten(), return_lse=True,
        block_table=torch.arange(len(q)).repeat_interleave(rows)[:, None],
    )  # fmt: skip
    joined, _ = samebits.merge_attention(gather(out), gather(lse))
    return joined.view(len(q), rows, *q.shape[1::2]).transpose(1, 2)


def compare(rank: int, store: Path) -> None:
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=60), PROCESSES, rank)
    torch.manual_seed(0)  # every process makes the same inputs, and reads its share of them
    q, (k_cache, v_cache) = torch.randn(3, 8, 4, 64), torch.randn(2, 3, 2, 1024, 64)
    inputs = q, k_cache, v_cache, torch.tensor([1000, 514, 20])
    whole = samebits.attention(*inputs)
    differing = (by_head(*inputs).view(torch.int32) != whole.view(torch.int32)).sum()
    error = (by_keys(*inputs) - whole).norm() / whole.norm()
    if rank == 0:
        print(f"by head: {differing} of {whole.numel()} elements differ in bits")
        print(f"by keys: relative difference {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # both processes are on this machine
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(compare, (Path(folder) / "store",), PROCESSES)
