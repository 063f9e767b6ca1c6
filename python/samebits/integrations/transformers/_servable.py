"""Finds the models that would fail at every call once they were patched."""

import torch
from transformers import PreTrainedModel

_MAX_HEAD_SIZE = 512


def require_servable(model: torch.nn.Module) -> None:
    """Refuses the head sizes and the dtype that the kernels do not take."""
    for name, module in model.named_modules():
        keys = getattr(module, "qk_head_dim", getattr(module, "head_dim", None))
        if isinstance(keys, int) and hasattr(module, "is_causal"):
            size = max(keys, getattr(module, "v_head_dim", None) or keys)
            if size > _MAX_HEAD_SIZE:
                raise ValueError(
                    f"patch: {name} has a head size of {size}, and samebits attention takes up to {_MAX_HEAD_SIZE}"
                )
        if isinstance(module, torch.nn.Linear) and module.weight.dtype == torch.float64:
            raise ValueError(f"patch: {name} is float64, and samebits takes float16, bfloat16 and float32")


def _trial_error(model: PreTrainedModel) -> Exception | None:
    """What a pass over two tokens raises, if anything."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=model.device))
    except Exception as error:
        return error
    finally:
        for module, mode in modes.items():
            module.training = mode
    return None


def needs_trial(model: PreTrainedModel) -> bool:
    """Whether the model may hand attention a bias or a mask of its own, and can show that on tokens alone.

    One that can run on FlashAttention does not, since that kernel takes neither.
    """
    return not model._supports_flash_attn and model.device.type != "meta" and _trial_error(model) is None


def require_trial(model: PreTrainedModel) -> None:
    """Refuses a model that ran with its own attention, and fails with ours."""
    if error := _trial_error(model):
        raise ValueError(f"patch: {type(model).__name__} does not run on samebits attention: {error}") from error
