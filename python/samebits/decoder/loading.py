"""From a checkpoint or a transformers model to the weights that a decoder runs."""

from typing import Any

import torch

from samebits.models.adapter_files import add_adapter, load_adapter_config
from samebits.models.adapters import read_model
from samebits.models.architectures import read_architecture
from samebits.models.checkpoint import ModelName, load_config, load_tokenizer, load_transformers_model
from samebits.models.codes import Target
from samebits.models.folder import is_adapter_folder, lacks_tokenizer
from samebits.models.modules import expected_modules, require_configured_frequencies, require_plain_modules
from samebits.models.quantized_checkpoint import blank_model, is_quantized, read_state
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
    _require_16_bits("quantize", dtype, linear_mode)


def _require_16_bits(what: str, dtype: torch.dtype | None, linear_mode: LinearMode) -> None:
    if dtype == torch.float32:
        raise ValueError(f"{what} needs dtype float16 or bfloat16, got float32")
    if linear_mode != "fixed":
        raise ValueError(f"{what} needs linear_mode='fixed', got {linear_mode!r}")


def from_checkpoint(
    name: ModelName, revision: str | None, adapter: ModelName | None, device: torch.device, dtype: torch.dtype | None,
    mode: LinearMode, quantize: WeightFormat | None,
) -> tuple[OwnedModel, Any, Any | None]:  # fmt: skip
    """The weights, an empty transformers model, and the tokenizer."""
    if adapter is not None or is_adapter_folder(name) or not is_quantized(stated := load_config(name, revision)):
        model, tokenizer = _model_and_tokenizer(name, dtype, revision, adapter)
        dtype = torch.bfloat16 if quantize is not None and model.dtype == torch.float32 else dtype
        return moved_out_of(model, device, supported_dtype(model, device, dtype), mode, quantize), model, tokenizer
    _require_16_bits("a quantised checkpoint", dtype, mode)
    model = blank_model(name, stated, revision)
    dtype = supported_dtype(model, device, dtype or (torch.bfloat16 if model.dtype == torch.float32 else None))
    tensors = copying(read_state(name, revision, model, Target(device, dtype)), device, dtype, quantize)
    return (
        OwnedModel(Transformer.build(*read_architecture(model.config), tensors, mode)),
        model,
        load_tokenizer(name, revision),
    )


def _require_plain_base(config: Any) -> None:
    if is_quantized(config):
        raise ValueError("an adapter on a quantised checkpoint is not supported: load the plain one, with quantize")
    read_architecture(config)


def _model_and_tokenizer(
    name: ModelName, dtype: torch.dtype | None, revision: str | None, adapter: ModelName | None
) -> tuple[Any, Any | None]:
    """An adapter's folder stands for the model that it names, with that adapter."""
    if adapter is None and not is_adapter_folder(name):
        return load_transformers_model(name, dtype, read_architecture, revision), load_tokenizer(name, revision)
    config = load_adapter_config(name if adapter is None else adapter)
    if adapter is None:
        if not config.base_model_name_or_path:
            raise ValueError(
                f"the adapter {name} names no base model: set base_model_name_or_path in its configuration"
            )
        adapter, name, revision = name, config.base_model_name_or_path, revision or config.revision
    model = load_transformers_model(name, dtype, _require_plain_base, revision)
    architecture, _ = read_architecture(model.config)
    add_adapter(model, adapter, config, architecture)
    require_plain_modules(model, architecture, expected_modules(architecture, model.config))
    has_own = is_adapter_folder(adapter) and not lacks_tokenizer(adapter)
    return model, load_tokenizer(adapter) if has_own else load_tokenizer(name, revision)


def supported_dtype(model: Any, device: torch.device, dtype: torch.dtype | str | None) -> torch.dtype:
    """The one to run in, once it is known that the model can run at all."""
    _, config = read_architecture(model.config)
    if not hasattr(model, "lm_head"):
        raise ValueError(f"the architecture {type(model).__name__} is not supported: it has no lm_head")
    dtype = checked_dtype(model.dtype if dtype is None else dtype)
    for kv_heads, head_dim in set(map(config.heads_of, range(len(config.windows)))):
        plan = plan_attention(1, 1, config.q_heads, kv_heads, head_dim, 0, dtype=dtype, device=device)
        if not plan.supported:
            raise ValueError(f"this model's attention is not supported: {plan.reason}")
    return dtype


def moved_out_of(
    model: Any, device: torch.device, dtype: torch.dtype, mode: LinearMode, quantize: WeightFormat | None
) -> OwnedModel:
    """Empties the model, so that each tensor is freed as soon as it is copied."""
    architecture, config, state = read_model(model)
    model.to_empty(device="meta")
    return OwnedModel(Transformer.build(architecture, config, copying(state, device, dtype, quantize), mode))


def shared_or_copied(
    model: Any, device: torch.device, dtype: torch.dtype, mode: LinearMode, copy: bool
) -> OwnedModel | SharedModel:
    architecture, config, state = read_model(model)
    if not copy and stray_tensor(state, architecture, device, dtype) is None:
        return SharedModel(model, device, dtype, mode)
    require_plain_modules(model, architecture, expected_modules(architecture, model.config))
    require_configured_frequencies(model, architecture, config)
    return OwnedModel(Transformer.build(architecture, config, copying(state, device, dtype, None), mode))
