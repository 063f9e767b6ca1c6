"""Decode kernels whose output bits depend on a row's own inputs alone."""

from importlib.metadata import PackageNotFoundError, version

from samebits import reference
from samebits._attention import attention, merge_attention, plan_attention
from samebits._cache import kv_accept, kv_write
from samebits._device import built_architectures, cpu_isa, device_facts
from samebits._host import AttentionPlan, DeviceFacts
from samebits._linear import linear
from samebits._rows import add_rmsnorm, embed, gated_silu, rmsnorm, rope
from samebits._sampling import RowPick, select
from samebits.decoder import Decoder, Generation

try:
    __version__ = version("samebits")
except PackageNotFoundError:  # imported from a source tree
    __version__ = "unknown"

__all__ = [
    "AttentionPlan",
    "Decoder",
    "DeviceFacts",
    "Generation",
    "RowPick",
    "add_rmsnorm",
    "attention",
    "built_architectures",
    "cpu_isa",
    "device_facts",
    "embed",
    "gated_silu",
    "kv_accept",
    "kv_write",
    "linear",
    "merge_attention",
    "plan_attention",
    "reference",
    "rmsnorm",
    "rope",
    "select",
]
