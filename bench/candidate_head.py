"""candidate_head beside the same three stages as torch ops, and beside the full head with topk."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

import samebits
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine, read_floor_us

# Hidden size, vocabulary, rank, candidates, and the form of `up`.
SHAPES: list[tuple[int, int, int | None, int, Literal["int8", "int4"] | None]] = [
    (4096, 128256, 256, 64, None),
    (4096, 151936, 512, 64, None),
    (2048, 151936, 128, 32, None),
    (4096, 128256, 1024, 256, None),
    (4096, 128256, 1024, 64, "int8"),
    (4096, 128256, 2048, 64, "int8"),
    (4096, 128256, 1024, 64, "int4"),
    (4096, 128256, None, 64, "int4"),
]
ROWS = (1, 8, 64)


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda") * scale


def torch_stages(hidden: Tensor, down: Tensor, up: Tensor, lm_head: Tensor, candidates: int) -> tuple[Tensor, Tensor]:
    ids = linear(linear(hidden, down), up).topk(candidates, sorted=False).indices
    logits, order = torch.bmm(lm_head[ids], hidden[:, :, None])[..., 0].float().sort(descending=True)
    return ids.gather(1, order), logits.log_softmax(-1)


class Head:
    def __init__(
        self, width: int, vocab: int, rank: int | None, candidates: int, form: Literal["int8", "int4"] | None
    ) -> None:
        self.width, self.vocab, self.rank, self.candidates, self.form = width, vocab, rank, candidates, form
        self.lm_head = random(vocab, width, scale=0.02)
        self.down = None if rank is None else random(rank, width, scale=0.02)
        self.ups = [self.random_up()]
        self.up_bytes = sum(part.nbytes for part in self.ups[0] if part is not None)
        self.ups += [self.random_up() for _ in range(input_sets(self.up_bytes) - 1)]

    def random_up(self) -> tuple[Tensor, Tensor | None]:
        up = random(self.vocab, self.rank or self.width)
        return (up, None) if self.form is None else samebits.quantize_up(up, self.form)

    def check(self, hidden: Tensor, ids: Tensor) -> None:
        """A wrong result has no time. Rounding may swap the last of a shortlist with the next."""
        up, up_scale = self.ups[0]
        want, _ = samebits.reference.candidate_head(
            hidden, self.down, up, self.lm_head, self.candidates, up_scale=up_scale
        )
        shared = (ids[:, :, None] == want[:, None]).any(-1).float().mean()
        if shared < 0.98:
            raise AssertionError(f"candidate_head is wrong: only {shared:.1%} of its ids are the reference's")

    def measure(self, rows: int) -> Row:
        hidden, sets = random(rows, self.width), len(self.ups)
        plan = samebits.plan_candidate_head(
            rows, self.width, self.vocab, self.rank, self.candidates, dtype=hidden.dtype, quantize=self.form
        )
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")

        def ours(index: int) -> tuple[Tensor, Tensor]:
            up, up_scale = self.ups[index]
            return samebits.candidate_head(
                hidden, self.down, up, self.lm_head, self.candidates, up_scale=up_scale, workspace=workspace
            )

        self.check(hidden, ours(0)[0])
        graph_us(ours, sets)  # lets the card settle after the check's float64 work
        other_bytes = 2 * self.width * ((self.rank or 0) + rows * self.candidates)
        row = {
            "workspace_mb": plan.workspace_bytes / 1e6,
            "samebits_us": (ours_us := graph_us(ours, sets)),
            "read_floor_us": read_floor_us(self.up_bytes + other_bytes),
            "full_head_us": graph_us(lambda _: linear(hidden, self.lm_head).topk(self.candidates), 1),
        }
        if self.form is None and (down := self.down) is not None:
            peer_us = graph_us(
                lambda i: torch_stages(hidden, down, self.ups[i][0], self.lm_head, self.candidates), sets
            )
            row |= {"torch_ops_us": peer_us, "ratio": ours_us / peer_us}
        return row


def cases() -> Iterator[Case]:
    head = lru_cache(maxsize=1)(Head)  # a shape's row counts share its weights

    def measure(shape: tuple[Any, ...], rows: int) -> Row:
        return head(*shape).measure(rows)

    for shape in SHAPES:
        width, vocab, rank, candidates, form = shape
        key = {"hidden": width, "vocab": vocab, "rank": rank or "none", "candidates": candidates}
        for rows in ROWS:
            yield Case({**key, "up": form or "float16", "rows": rows}, partial(measure, shape, rows))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.run(cases(), benchmark.parse_args(), machine)


if __name__ == "__main__":
    main()
