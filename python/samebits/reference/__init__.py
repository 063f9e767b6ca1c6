"""Each op's meaning in plain torch: slow, in float64, and with no promise about bits.

Results are rounded to the input's dtype, so pass float64 inputs to get an unrounded answer.
"""

from samebits.reference._attention import attention, merge_attention
from samebits.reference._cache import kv_accept, kv_write, rope_kv_write
from samebits.reference._candidate_head import candidate_head, dequantize_up
from samebits.reference._delta import causal_conv, gated_delta
from samebits.reference._experts import experts, route
from samebits.reference._linear import head_linear, linear, quantized_linear
from samebits.reference._mla import dequantize_latent, mla_attention, mla_write
from samebits.reference._rows import add_rmsnorm, embed, gated_gelu, gated_sigmoid, gated_silu, rmsnorm, rope, tanh
from samebits.reference._sampling import log_probs, sample, select, top_tokens

__all__ = [
    "add_rmsnorm", "attention", "candidate_head", "causal_conv", "dequantize_latent", "dequantize_up", "embed",
    "experts", "gated_delta", "gated_gelu", "gated_sigmoid", "gated_silu", "head_linear",
    "kv_accept", "kv_write", "linear", "log_probs",
    "merge_attention", "mla_attention", "mla_write", "quantized_linear", "rmsnorm", "rope", "rope_kv_write", "route",
    "sample", "select", "tanh", "top_tokens",
]  # fmt: skip
