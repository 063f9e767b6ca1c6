"""A `Transformer` as vLLM's runner calls a model, on vLLM's paged cache."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

from samebits.integrations.vllm._caches import KeyCache, StateCache
from samebits.models.blocks import CacheSize, LayerCache, PassInputs, Recurrence
from samebits.models.delta import DeltaRule
from samebits.models.transformer import Transformer
from samebits.ops.rows import embed


class Model(torch.nn.Module):
    def __init__(self, transformer: Transformer, vllm_config: VllmConfig) -> None:
        super().__init__()
        self.transformer = transformer
        self._caches = {
            f"model.layers.{i}.attn": StateCache(transformer, vllm_config)
            if isinstance(layer.attention, DeltaRule)
            else KeyCache(transformer)
            for i, layer in enumerate(transformer.layers)
        }
        self._draft_tokens = vllm_config.num_speculative_tokens
        vllm_config.compilation_config.static_forward_context.update(self._caches)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return embed(self.transformer.embedding, input_ids, scale=self.transformer.embedding_scale)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: object) -> Any:
        return self.transformer.forward(*self.inputs_and_cache(input_ids, positions))

    def inputs_and_cache(self, input_ids: Tensor, positions: Tensor) -> tuple[PassInputs, Iterable[LayerCache]]:
        context = get_forward_context()
        name = next(name for name, cache in self._caches.items() if isinstance(cache, KeyCache))
        if context.attn_metadata is None:  # vLLM measures the memory of a pass before it makes the cache
            no_rows = input_ids.new_zeros(2)
            inputs = PassInputs(input_ids, positions, torch.full_like(positions, -1), no_rows, no_rows[:1])
            inputs = inputs._replace(recurrence=Recurrence(no_rows[:1], no_rows[:1]))
            return inputs, self.transformer.new_cache(CacheSize(1, 16))
        batch = context.attn_metadata[name]
        one_each = batch.max_query_len == 1 and batch.num_reqs == len(input_ids)
        inputs = PassInputs(
            input_ids, positions, context.slot_mapping[name], None if one_each else batch.query_start_loc,
            batch.seq_lens[: batch.num_reqs], batch.block_table_tensor[: batch.num_reqs],
        )  # fmt: skip
        if self.transformer.has_states:
            inputs = inputs._replace(recurrence=self._recurrence(context.attn_metadata, inputs))
        return inputs, [cache.tensors() for cache in self._caches.values()]

    def _recurrence(self, batches: dict[str, Any], inputs: PassInputs) -> Recurrence:
        """A pass that is short enough to hold a draft leaves all but its first row out of the states."""
        ends = inputs.seq_lens
        slots = torch.stack([batches[name].block_table_tensor[: len(ends), 0] for name in self._caches])
        starts = ends - (1 if inputs.row_offsets is None else inputs.row_offsets[: len(ends) + 1].diff())
        if not self._draft_tokens:
            return Recurrence(slots.where(ends > 0, -1), starts)
        number, cache = next((i, each) for i, each in enumerate(self._caches.values()) if isinstance(each, StateCache))
        counts, pages = cache.kv_cache[-1][:, 0], slots[number].where(ends > 0, 0)  # no sequence has page 0
        held, settled = counts[pages], ends.where(ends - starts > self._draft_tokens + 1, starts + 1).int()
        counts[pages] = settled
        return Recurrence(slots.where(ends > 0, -1), starts, held, settled)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.transformer.head(hidden_states)
