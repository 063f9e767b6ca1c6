"""The bookkeeping ops of vLLM's CPU runner, in plain torch, since only its CPU build has them compiled.

A batch has a `slot` for each request, which is its row in the runner's tables, and `offsets` to its rows of the pass.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor


def _requests(slots: Tensor, offsets: Tensor) -> Iterator[tuple[int, slice]]:
    rows = (slice(*ends) for ends in pairwise(offsets.tolist()))
    return zip(slots.tolist(), rows, strict=False)


def _copy_texts(out: Tensor, slots: Tensor, offsets: Tensor, texts: Tensor, starts: Tensor) -> None:
    for slot, rows in _requests(slots, offsets):
        tokens = texts[slot, int(starts[slot]) :][: rows.stop - rows.start]
        out[rows][: len(tokens)] = tokens


def prepare_prefill_inputs_cpu(
    tokens: Tensor, _ahead: Tensor, slots: Tensor, offsets: Tensor, texts: Tensor, _known: Tensor, cached: Tensor
) -> None:
    _copy_texts(tokens, slots, offsets, texts, cached)


def combine_sampled_and_draft_tokens_cpu(
    tokens: Tensor, slots: Tensor, last: Tensor, offsets: Tensor, lengths: Tensor, known: Tensor, *_: object
) -> Tensor:
    """Gives decode rows their tokens, and returns the rows that need logits. There are no drafts."""
    rows, decodes = offsets[1 : len(slots) + 1].long() - 1, lengths[: len(slots)] > known[slots]
    tokens[rows[decodes]] = last[slots[decodes], 0].to(tokens.dtype)
    return rows


def prepare_pos_seq_lens_cpu(
    slots: Tensor, offsets: Tensor, cached: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()[: len(slots)] = cached[slots] + offsets[: len(slots) + 1].diff()
    for slot, rows in _requests(slots, offsets):
        positions[rows] = torch.arange(rows.stop - rows.start) + cached[slot]


def gather_block_table_cpu(pages: Tensor, out: Tensor, slots: Tensor, *_: object) -> None:
    out[: len(slots)] = pages[slots]


def compute_slot_mapping_cpu(
    pages: Tensor,
    out: Tensor,
    slots: Tensor,
    offsets: Tensor,
    positions: Tensor,
    page_size: int,
    _used: bool,
    padding: int,
) -> None:
    out.fill_(padding)
    for slot, rows in _requests(slots, offsets):
        out[rows] = pages[slot, positions[rows] // page_size].long() * page_size + positions[rows] % page_size


def post_update_cpu(
    slots: Tensor, cached: Tensor, last: Tensor, _tallies: object, sampled: Tensor, counts: Tensor, _rejected: Tensor,
    offsets: Tensor, texts: Tensor, lengths: Tensor,
) -> None:  # fmt: skip
    for (slot, rows), token, count in zip(
        _requests(slots, offsets), sampled[:, 0].tolist(), counts.tolist(), strict=True
    ):
        cached[slot] += rows.stop - rows.start
        if count:
            last[slot] = texts[slot, int(lengths[slot]) :][:1] = token
            lengths[slot] += 1


def get_prompt_logprobs_token_ids_cpu(
    rows: int, offsets: Tensor, slots: Tensor, cached: Tensor, texts: Tensor
) -> Tensor:
    _copy_texts(following := torch.zeros(rows, dtype=torch.int64), slots, offsets, texts, cached + 1)
    return following


def apply_logit_bias_cpu(
    logits: Tensor, slots: Tensor, positions: Tensor, allowed_counts: Tensor, allowed: Tensor, biased_counts: Tensor,
    biased: Tensor, biases: Tensor, least_lengths: Tensor, end_counts: Tensor, may_end_anyway: Tensor, ends: Tensor,
    _: bool,
) -> None:  # fmt: skip
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if len(ids := allowed[slot, : allowed_counts[slot]]):
            row.copy_(torch.full_like(row, -math.inf).index_put_((ids,), row[ids]))
        row[biased[slot, : biased_counts[slot]]] += biases[slot, : biased_counts[slot]]
        if position + 1 < least_lengths[slot]:
            masked = row.index_fill(0, ends[slot, : end_counts[slot]].long(), -math.inf)
            if not (may_end_anyway[slot] and masked.max() == -math.inf):  # a grammar may leave nothing else
                row.copy_(masked)
