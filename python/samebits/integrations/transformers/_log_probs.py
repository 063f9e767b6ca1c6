"""A patched model's log-probabilities of its input's own tokens, without all the logits."""

import operator
from numbers import Real

import torch
from torch import Tensor, nn

from samebits.integrations.transformers._layers import WANTED, is_foreign
from samebits.integrations.transformers._packing import text_starts
from samebits.integrations.transformers._patch import root_on_blocks
from samebits.ops.library import autocast
from samebits.ops.sampling import log_probs


def token_log_probs(
    model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None, *,
    last: int | None = None, temperature: float = 1.0,
) -> Tensor:  # fmt: skip
    """The log-probability of each token but the first, as float32 `[B, n - 1]`, with the bits of `Decoder.score`.

    Padding gives 0, and so does a text's first token. It has gradients, and never holds all the logits unless the head
    is wrapped, as by an adapter, or the logits are capped.

    Args:
        model: a patched model of an architecture that `Decoder` runs. It is called once, so pass the outermost wrapper,
            such as DDP's.
        last: scores only that many tokens at the end of each row, as `[B, last]`.
        temperature: 0 counts as 1.
    """
    if isinstance(root := root_on_blocks(model), str) or (head := root.get_output_embeddings()) is None:
        reason = root if isinstance(root, str) else "it has no head"
        raise ValueError(
            f"token_log_probs: model needs to be a patched language model that a Decoder would take: {reason}"
        )
    if not isinstance(input_ids, Tensor) or not isinstance(temperature, Real):
        raise TypeError("token_log_probs: input_ids needs to be a tensor, and temperature one number")
    last = input_ids.shape[-1] - 1 if last is None else operator.index(last)
    if input_ids.ndim != 2 or not 0 <= last < input_ids.shape[1]:
        raise ValueError(
            f"token_log_probs: input_ids needs shape [B, n] with n above last={last}, got {list(input_ids.shape)}"
        )
    if attention_mask is not None and attention_mask.shape != input_ids.shape:
        raise ValueError(
            f"token_log_probs: attention_mask needs shape {list(input_ids.shape)}, got {list(attention_mask.shape)}"
        )
    live = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    positions = live.cumsum(1) if position_ids is None else position_ids
    ids = input_ids.where(live & ~text_starts(positions, live), -1)[:, input_ids.shape[1] - last :]
    inputs = {
        "input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids, "use_cache": False,
        "logits_to_keep": last + 1, "return_dict": True,
    }  # fmt: skip
    is_capped = getattr(root.config.get_text_config(), "final_logit_softcapping", None) is not None
    if is_capped or type(head).forward is not nn.Linear.forward or is_foreign(head):
        return log_probs(autocast(model(**inputs).logits[:, :-1]), ids, temperature=temperature or 1.0)
    # The head has to compute them inside the call, where a wrapper has gathered its weight and awaits its gradient.
    setattr(head, WANTED, (ids, temperature or 1.0))
    try:
        result: Tensor = model(**inputs).logits
    finally:
        setattr(head, WANTED, None)
    return result
