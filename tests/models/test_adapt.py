"""The choice of drafts, against a made-up machine and made-up texts. No clock and no model take part."""

import random
from collections import Counter, deque

import pytest

from samebits.decoder.adapt import Chooser, Draft, Experience, Outcome, options_for
from samebits.decoder.draws import round_ops
from samebits.decoder.repeats import Repeats
from samebits.decoder.scheduler import Job
from support import ints

# The cost of a drafter's pass and of each row, the rows that are free, what the chooser assumes, and its lag.
MACHINES = {
    "gpu": (0.45, 0.012, 160, 160, 2),
    "gpu, small model": (1.0, 0.02, 400, 160, 2),
    "gpu, less arithmetic": (0.35, 0.02, 60, 160, 2),
    "cpu": (0.5, 0.02, 6, 5, 1),
    "cpu, slow rows": (0.8, 0.15, 3, 5, 1),
}


def looked_up(text, count):
    drafts, lengths = ints([[0] * count]), ints([len(text)])
    round_ops.look_up(drafts, ints([[*text, 0]]), lengths, lengths + 1, ints([[0, -1, 0, -1]]))
    return drafts[0].tolist()


def made_up_text(rng, kind):
    start = [rng.randrange(10_000) for _ in range(100)]
    return start * 5 if kind == "repeating" else start + [rng.randrange(10_000) for _ in range(400)]


def simulate(machine, batch, kinds, text_kind, acceptance, seed=0):
    """The time for 256 tokens of each text, over that without drafts, and how often each draft ran."""
    rng, (pass_cost, row_cost, free_rows, assumed, lag) = random.Random(seed), MACHINES[machine]
    chooser = Chooser(options_for(kinds, 4, True, True), Experience(), assumed)
    whole = {Job(text[:100], 999): text for text in (made_up_text(rng, text_kind) for _ in range(batch))}

    def seconds(draft):
        verify = max(1 + row_cost * (draft.rows - 1), batch * draft.rows / free_rows)
        return verify + (draft.length * max(pass_cost, batch / free_rows) if draft.kind == "model" else 0)

    unread, total, tokens, used = deque(), 0.0, 0, Counter()
    while tokens < 256 * batch:
        while len(unread) < lag:
            unread.append(chooser.choose(whole, batch, 1024))
        draft, outcome = unread.popleft(), [0, 0, 0]
        for job, text in whole.items():
            chance = acceptance if draft.kind == "model" else float(text_kind == "repeating")
            right = next((i for i in range(draft.length) if rng.random() >= chance), draft.length)
            rescued = draft.tree and right < draft.length and rng.random() < acceptance * 0.8
            job.text += text[len(job.text) : len(job.text) + 1 + right + rescued]
            outcome = [a + b for a, b in zip(outcome, (right, right < draft.length, rescued), strict=True)]
            tokens += 1 + right + rescued
        captured = used[draft] > 0
        chooser.note(
            draft, batch, batch, seconds(draft) * rng.uniform(0.99, 1.03) if captured else None, Outcome(*outcome)
        )
        total, used[draft] = total + seconds(draft), used[draft] + 1
    return total / (tokens / batch * seconds(Draft())), used


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batch", [1, 3, 16, 64, 256])
def test_drafts_never_cost_more_than_three_percent(machine, batch):
    for kinds, acceptance in ((["ngram"], 0), *((["ngram", "model"], share) for share in (0, 0.3, 0.6, 0.75, 0.9))):
        seeds = range(5 if batch < 16 else 1)
        mean = sum(simulate(machine, batch, kinds, "open", acceptance, seed)[0] for seed in seeds) / len(seeds)
        assert mean < 1.03, (kinds, acceptance)


@pytest.mark.parametrize(("machine", "batch", "most"), [("gpu", 1, 0.72), ("gpu", 16, 0.72), ("cpu", 1, 0.85)])
def test_a_good_drafter_is_used(machine, batch, most):
    assert sum(simulate(machine, batch, ["ngram", "model"], "open", 0.92, seed)[0] for seed in range(5)) / 5 < most


@pytest.mark.parametrize("machine", ["gpu", "cpu"])
def test_a_text_that_repeats_gets_ngram_drafts_and_not_the_model(machine):
    share, used = simulate(machine, 1, ["ngram", "model"], "repeating", 0.92)
    assert share < 0.3
    assert used[Draft("ngram", 4)] > 0.8 * sum(used.values())


def test_a_draft_that_does_not_fit_is_not_chosen():
    chooser, jobs = Chooser(options_for(["host"], 4, False, True), Experience(), 999), [Job([1], 9) for _ in range(10)]
    for draft in (Draft(), Draft(), Draft("host", 4)):
        chooser.note(draft, 0, 10, 1.0, Outcome(40, 0, 0))
    assert [chooser.choose(jobs, 0, rows).length for rows in (50, 49, 29, 19)] == [4, 2, 1, 0]


def test_the_host_guesses_as_the_look_up_op_does():
    rng, repeats = random.Random(0), Repeats()
    job, hits = Job([rng.randrange(4) for _ in range(9)], 999), []
    repeats.chances([job])
    for _ in range(300):
        [guess] = looked_up(job.text, 1)
        job.text.append(rng.randrange(5))
        repeats.chances([job])
        hits.append(guess == job.text[-1])
        assert repeats._texts[job].was_hit == hits[-1]
    assert 30 < sum(hits) < 100
