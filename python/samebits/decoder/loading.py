"""From a checkpoint or a transformers model to the weights that a decoder runs."""

from typing import Any

import torch

from samebits.models.architectures import read_architecture
from samebits.models.modules import expected_modules, require_configured_frequencies, require_plain_modules
from samebits.models.sources import OwnedModel, SharedModel, stray_tensor
from samebits.models.transformer import Transformer
from samebits.models.weights import copying
from samebits.ops.attention import plan_attention
from samebits.ops.library import dtype_name
from samebits.ops.linear import LinearMode
from samebits.ops.quantized_weight import WEIGHT_FORMATS, WeightFormat

DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    if name not in DTYPES:
        raise ValueError(f"dtype needs to be one of {', '.join(DTYPES)}, got {name}")
    return DTYPES[name]


def check_quantize(quantize: str, dtype: torch.dtype | None, linear_mode: LinearMode) -> None:
    if quantize not in WEIGHT_FORMATS:
        raise ValueError(f"quantize needs to be None, 'int4' or 'float8', got {quantize!r}")
    if dtype == torch.float32:
        raise ValueError("quantize needs dtype float16 or bfloat16, got float32")
    if linear_mode != "fixed":
        raise ValueError(f"quantize needs linear_mode='fixed', got {linear_mode!r}")


def supported_dtype(model: Any, device: torch.device, dtype: torch.dtype | str | None) -> torch.dtype:
    """The one to run in, once it is known that the model can run at all."""
    _, config = read_architecture(model.config)
    if not hasattr(model, "lm_head"):
        raise ValueError(f"the architecture {type(model).__name__} is not supported: it has no lm_head")
    dtype = checked_dtype(model.dtype if dtype is None else dtype)
    plan = plan_attention(1, 1, config.q_heads, config.kv_heads, config.head_dim, 0, dtype=dtype, device=device)
    if not plan.supported:
        raise ValueError(f"this model's attention is not supported: {plan.reason}")
    return dtype


def moved_out_of(
    model: Any, device: torch.device, dtype: torch.dtype, mode: LinearMode, quantize: WeightFormat | None
) -> OwnedModel:
    """Empties the model, so that each tensor is freed as soon as it is copied."""
    architecture, config = read_architecture(model.config)
    state = architecture.text_tensors(model.state_dict())
    model.to_empty(device="meta")
    return OwnedModel(Transformer.build(architecture, config, copying(state, device, dtype, quantize), mode))


def shared_or_copied(
    model: Any, device: torch.device, dtype: torch.dtype, mode: LinearMode, copy: bool
) -> OwnedModel | SharedModel:
    architecture, config = read_architecture(model.config)
    state = architecture.text_tensors(model.state_dict())
    if not copy and stray_tensor(state, device, dtype) is None:
        return SharedModel(model, device, dtype, mode)
    require_plain_modules(model, architecture, expected_modules(architecture, model.config))
    require_configured_frequencies(model, architecture, config)
    return OwnedModel(Transformer.build(architecture, config, copying(state, device, dtype, None), mode))
