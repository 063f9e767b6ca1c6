"""Finds padding in a rectangular batch of ids, which the decoder would read as text."""

from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from numbers import Integral
from typing import Any, NamedTuple


class EdgeTokens(NamedTuple):
    """The ids that are declared to pad a text, and to start one."""

    pads: frozenset[int] = frozenset()
    starts: frozenset[int] = frozenset()


def edge_tokens(*holders: Any) -> EdgeTokens:
    """From tokenizers and configurations."""

    def declared(name: str) -> frozenset[int]:
        return frozenset(int(token) for each in holders if isinstance(token := getattr(each, name, None), Integral))

    return EdgeTokens(declared("pad_token_id"), declared("bos_token_id"))


def _run(ids: Iterable[int], token: int) -> int:
    return len(list(takewhile(token.__eq__, ids)))


def require_unpadded(rows: Sequence[list[int]], tokenizer: Any, of_model: EdgeTokens, ends: Collection[int]) -> None:
    """One start token before every row is text, and so is one end token after every row, even if that id also pads.

    End tokens count as padding too, since that is what people pad with when a tokenizer has no padding token.
    """
    own = edge_tokens(tokenizer)
    pads, starts = own.pads | of_model.pads, own.starts | of_model.starts
    for token in sorted(pads.union(ends)):
        for edge, runs, may_be_text in (
            ("begins", [_run(row, token) for row in rows], token in starts or token not in pads),
            ("ends", [_run(reversed(row), token) for row in rows], token in ends),
        ):
            if any(runs) and not (may_be_text and set(runs) == {1}):
                raise ValueError(
                    f"prompt {runs.index(max(runs))} {edge} with what looks like padding (id {token}), which the "
                    "decoder would read as text: pass strings, or lists of ids without padding. Lists may differ in "
                    "length, and are used as they are"
                )
