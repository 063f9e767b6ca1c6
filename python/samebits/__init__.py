"""Decode kernels whose output bits depend on a row's own inputs alone."""

from importlib.metadata import PackageNotFoundError, version

from samebits import reference
from samebits._host import ORDER_VERSION, AttentionPlan, CandidateHeadBucket, CandidateHeadPlan, DeviceFacts, LinearPlan
from samebits.decoder import Decoder, Drafter, Generation, GenerationError, Stream
from samebits.factors import CandidateHead, Factors, Recall, factorize, fit_factors, measure_recall
from samebits.ops.attention import attention, merge_attention, plan_attention
from samebits.ops.cache import kv_accept, kv_write, rope_kv_write
from samebits.ops.candidate_head import candidate_head, plan_candidate_head
from samebits.ops.delta import causal_conv, gated_delta
from samebits.ops.device import built_architectures, cpu_isa, cpu_isas, device_facts
from samebits.ops.experts import Routes, experts, experts_workspace_bytes, route
from samebits.ops.linear import head_linear, linear, linear_schedules, plan_linear, quantized_linear
from samebits.ops.mla import mla_attention, mla_write, plan_mla_attention
from samebits.ops.quantize import quantize
from samebits.ops.quantized_up import quantize_up
from samebits.ops.quantized_weight import QuantizedWeight
from samebits.ops.rows import add_rmsnorm, embed, gated_gelu, gated_sigmoid, gated_silu, rmsnorm, rope, tanh
from samebits.ops.sampling import RowPick, linear_log_probs, log_probs, sample, select, top_tokens

try:
    __version__ = version("samebits")
except PackageNotFoundError:  # imported from a source tree
    __version__ = "unknown"

__all__ = [
    "ORDER_VERSION",
    "AttentionPlan",
    "CandidateHead",
    "CandidateHeadBucket",
    "CandidateHeadPlan",
    "Decoder",
    "DeviceFacts",
    "Drafter",
    "Factors",
    "Generation",
    "GenerationError",
    "LinearPlan",
    "QuantizedWeight",
    "Recall",
    "Routes",
    "RowPick",
    "Stream",
    "add_rmsnorm",
    "attention",
    "built_architectures",
    "candidate_head",
    "causal_conv",
    "cpu_isa",
    "cpu_isas",
    "device_facts",
    "embed",
    "experts",
    "experts_workspace_bytes",
    "factorize",
    "fit_factors",
    "gated_delta",
    "gated_gelu",
    "gated_sigmoid",
    "gated_silu",
    "head_linear",
    "kv_accept",
    "kv_write",
    "linear",
    "linear_log_probs",
    "linear_schedules",
    "log_probs",
    "measure_recall",
    "merge_attention",
    "mla_attention",
    "mla_write",
    "plan_attention",
    "plan_candidate_head",
    "plan_linear",
    "plan_mla_attention",
    "quantize",
    "quantize_up",
    "quantized_linear",
    "reference",
    "rmsnorm",
    "rope",
    "rope_kv_write",
    "route",
    "sample",
    "select",
    "tanh",
    "top_tokens",
]
