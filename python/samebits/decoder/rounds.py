"""A round: draft, verify, pick, accept and advance. On a GPU it is one graph, and takes nothing from the host."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.decoder.drafters import DraftModel, ModelDrafter
from samebits.decoder.graphs import Download, is_queued, padded_rows
from samebits.decoder.passes import PassRunner
from samebits.decoder.state import BatchState, round_ops, upload
from samebits.models.transformer import PassInputs
from samebits.ops.sampling import log_probs

DeviceDrafter = Literal["ngram"] | ModelDrafter | None
"""What writes a round's drafts. With `None` they are the host's."""


class Yield(NamedTuple):
    """What a round gave one sequence."""

    tokens: list[int]
    """-1, as the last, stands for logits that have no token."""
    logprobs: list[float]
    first_row: int
    """Of the round's logits."""


class Report:
    """A round's results, on their way to the host."""

    def __init__(self, report: Tensor, batch: int, logits: Tensor | None) -> None:
        self.logits = logits
        self._download, self._batch = Download(report), batch

    def wait(self) -> list[Yield]:
        offsets, counts, picks, logprobs = (part.tolist() for part in _fields(self._download.wait(), self._batch))
        return [
            Yield(picks[first : first + count], logprobs[first : first + count], first)
            for first, count in zip(offsets[:-1], counts, strict=True)
        ]


def _fields(report: Tensor, batch: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row offsets, accepted counts, and each row's pick and log-probability: one buffer, so that it is one copy."""
    rows = (len(report) - 2 * batch - 1) // 2
    offsets, counts, picks, logprobs = report.split_with_sizes([batch + 1, batch, rows, rows])
    return offsets, counts, picks, logprobs.view(torch.float32)


class Rounds:
    """The buffers of a runner's rounds, and the draft model's cache."""

    def __init__(self, runner: PassRunner) -> None:
        batch, rows, device = runner.batch, runner.max_logit_rows, runner.device
        self.runner = runner
        self.state = BatchState(batch, runner.capacity, runner.model.config.vocab_size, device)
        self._drafts = torch.zeros((batch, rows // batch - 1), dtype=torch.int32, device=device)
        self._rows = self._drafts.new_zeros((4, rows))
        self._row_seeds = self._drafts.new_zeros(rows, dtype=torch.int64)
        self._seq_lens = self._drafts.new_zeros(batch)
        self._report = self._drafts.new_zeros(2 * batch + 1 + 2 * rows)
        self._model_drafter: ModelDrafter | None = None

    def model_drafter(self, draft: DraftModel) -> ModelDrafter:
        """The last one, with its cache and graphs, if it is for the same model and head."""
        if self._model_drafter is None or not self._model_drafter.draft.is_same(draft):
            self._model_drafter = None  # frees the old cache before the new one is made
            self._model_drafter = ModelDrafter(draft, self.runner, self._drafts.shape[1])
        return self._model_drafter

    def set_drafts(self, drafts: Sequence[list[int]]) -> None:
        """The first sequences' drafts, for a round that has no drafter of its own."""
        width = self._drafts.shape[1]
        upload(self._drafts[: len(drafts)], [draft + [-1] * (width - len(draft)) for draft in drafts])

    def start(self, running: int, drafter: DeviceDrafter, draft_tokens: int, keep_logits: bool) -> Report:
        """Queues a round, in which at most `running` sequences still run."""
        runner, each = self.runner, 1 + draft_tokens
        rows = min(padded_rows(runner.device, running * each), runner.batch * each)
        # A graph that holds a draft model's addresses must go when that model's cache does.
        graphs = drafter.runner.graphs if isinstance(drafter, ModelDrafter) else runner.graphs
        graphs.run((rows, draft_tokens, drafter == "ngram"), lambda: self._run(rows, drafter, draft_tokens))
        return Report(self._report, runner.batch, runner.logits[:rows].clone() if keep_logits else None)

    def _run(self, rows: int, drafter: DeviceDrafter, draft_tokens: int) -> None:
        runner, state, drafts = self.runner, self.state, self._drafts[:, :draft_tokens]
        row_offsets, counts, picks, logprobs = _fields(self._report, runner.batch)
        if isinstance(drafter, ModelDrafter):
            drafter.write(state, drafts)
        elif drafter == "ngram":
            round_ops.look_up(drafts, *state.texts)
        round_ops.pack(self._rows, self._row_seeds, row_offsets, self._seq_lens, *state.texts, drafts, state.seeds)
        if not is_queued(runner.device):
            rows = int(row_offsets[-1])

        tokens, positions, slots, next_positions = self._rows[:, :rows]
        hidden = runner.model.forward(PassInputs(tokens, positions, slots, row_offsets, self._seq_lens), runner.cache)
        logits = runner.model.head(hidden, runner.logits[:rows])
        state.sample(logits, self._row_seeds[:rows], next_positions, None, picks[:rows])
        log_probs(logits, picks[:rows], out=logprobs[:rows])
        round_ops.accept(counts, *state.texts, tokens, picks[:rows], row_offsets, state.is_end)
