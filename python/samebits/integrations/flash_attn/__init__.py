"""FlashAttention 2's functions, on samebits' kernels."""

from samebits.integrations.flash_attn._batched import flash_attn_func
from samebits.integrations.flash_attn._kvcache import flash_attn_with_kvcache
from samebits.integrations.flash_attn._varlen import flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
