"""The scheduler and its pages, with no model. A page here holds, for each slot, the text that led to its key."""

import random
from collections import deque

import pytest

from samebits.decoder.pages import PAGE_SIZE, PagePool, pages_for
from samebits.decoder.scheduler import UNKNOWN, Job, Room, Scheduler


def next_token(text):
    return hash(tuple(text)) % 5


class Device:
    """Runs plans as they are queued, and checks that each row finds its own text's keys."""

    def __init__(self, pages, room, rng):
        self.slots, self.room, self.rng = [None] * (pages * PAGE_SIZE), room, rng
        self.texts, self.tables, self.rows = {}, {}, 0

    def slot(self, place, position):
        return self.tables[place][position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def run(self, plan):
        for place, job in plan.admitted:
            self.texts[place] = job.text[:]
        for place, first, pages in plan.new_pages:
            self.tables[place] = self.tables.get(place, [])[:first] + pages
        entries, segments, gains = zip(*[iter(plan.entries)] * 4, strict=True), [], []
        for job, (place, first, scored, stop) in zip(plan.jobs, entries, strict=True):
            text, gain = self.texts[place], list(range(scored, stop))
            first, rows = len(text) - 1 if first == UNKNOWN else first, text[:stop]
            if stop == UNKNOWN:
                drafted, rows = min(plan.draft_rows, job.limit - len(text) - 1), text[:]
                accepted = self.rng.randint(0, drafted) if drafted >= 0 else -1
                for _ in range(accepted + 1):
                    text.append(next_token(text))
                gain = text[len(rows) :]
                rows = text[:-1] + [9] * (drafted - accepted) if drafted >= 0 else []
            segments.append((place, first, rows))
            gains.append(gain)
        written = {
            self.slot(p, i): tuple(rows[: i + 1]) for p, first, rows in segments for i in range(first, len(rows))
        }
        count = sum(max(len(rows) - first, 0) for _, first, rows in segments)
        assert len(written) == count <= plan.rows <= self.room.rows + plan.draft_rows
        assert sum(map(len, gains)) <= plan.logit_rows <= self.room.logit_rows
        self.rows += count
        for slot, key in written.items():
            self.slots[slot] = key
        for place, _, rows in segments:
            assert all(self.slots[self.slot(place, i)] == tuple(rows[: i + 1]) for i in range(len(rows)))
        return gains


def run(jobs, pages, room, drafts=(0,), depth=2, seed=0, ends=lambda job: False):
    """Returns the rows that it took, the rounds, and the positions that each known text got logits for."""
    rng = random.Random(seed)
    scheduler, device, unread, rounds = Scheduler(jobs, pages, room), Device(pages, room, rng), deque(), 0
    scored = {job: [] for job in jobs}
    while not all(job.done for job in jobs):
        while len(unread) < depth and (plan := scheduler.plan(rng.choice(drafts))):
            unread.append((plan, device.run(plan)))
            rounds += 1
        plan, gains = unread.popleft()
        for job, gain in zip(plan.jobs, gains, strict=True):
            if job.scored is not None:
                scored[job] += gain
                job.done = len(scored[job]) == job.limit - 1 - job.scored
            elif gain and not job.done:
                job.text += gain
                job.done = len(job.text) == job.limit or ends(job)
        scheduler.read(plan)
    assert scheduler._pool.available == pages
    return device.rows, rounds, scored


def drawn_prompts(rng, count):
    starts = [[rng.randrange(5) for _ in range(rng.randrange(60))] for _ in range(3)]
    return [rng.choice(starts) + [rng.randrange(5) for _ in range(rng.randint(1, 20))] for _ in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_every_row_finds_its_own_keys_and_every_text_ends(seed):
    rng = random.Random(seed)
    prompts = drawn_prompts(rng, 14)
    jobs = [Job(prompt[:], len(prompt) + rng.randint(1, 50)) for prompt in prompts for _ in range(rng.randint(1, 2))]
    lengths = [len(job.text) for job in jobs]
    pages, places = max(pages_for(job.limit - 1) for job in jobs) + rng.choice([0, 3, 9, 99]), rng.randint(1, 6)
    room = Room(places, 8 * places + rng.randrange(60), 4 * places)
    drafts = rng.choice([(0,), (3,), (0, 1, 3)])
    run(jobs, pages, room, drafts, rng.randint(1, 2), seed, ends=lambda job: job.text[-3:] == [0, 0, 0])
    for job, length in zip(jobs, lengths, strict=True):
        assert len(job.text) > length
        assert job.text[length:] == [next_token(job.text[:i]) for i in range(length, len(job.text))]


@pytest.mark.parametrize("seed", range(20))
def test_a_known_text_gets_logits_for_each_wanted_position_once(seed):
    rng = random.Random(seed)
    jobs = [Job(text, len(text) + 1, rng.randrange(len(text))) for text in drawn_prompts(rng, 20)]
    room = Room(rng.randint(1, 5), rng.randint(1, 90), rng.randint(1, 40))
    _, _, scored = run(jobs, rng.choice([5, 8, 99]), room)
    assert scored == {job: list(range(job.scored, len(job.text))) for job in jobs}


@pytest.mark.parametrize("places", [1, 8])
def test_eight_samples_cache_their_prompt_once(places):
    prompt = list(range(10 * PAGE_SIZE + 1))
    rows, _, _ = run([Job(prompt[:], len(prompt) + 5) for _ in range(8)], 10 + 8 + 7, Room(places, 2048, 8))
    assert rows == 10 * PAGE_SIZE + 8 * 5


def test_prompts_are_cached_beside_running_texts_and_take_freed_places():
    jobs = [Job([1], 101), *(Job([i] * 50, 55) for i in range(2, 12))]
    rows, rounds, _ = run(jobs, 99, Room(2, 16, 2))
    assert (rows, rounds) == (100 + 10 * 54, 100)


def test_the_youngest_is_evicted_and_computed_again():
    def rows_with(pages):
        return run([Job([i], 1 + 4 * PAGE_SIZE) for i in range(2)], pages, Room(2, 99, 2))[0]

    assert rows_with(8) == 8 * PAGE_SIZE
    assert rows_with(4) == 10 * PAGE_SIZE  # it had two pages when the older one needed a third


def test_a_page_that_was_given_away_does_not_lead_to_its_old_followers():
    pool, old, new = PagePool(3), [1] * PAGE_SIZE + [2] * PAGE_SIZE, [3] * PAGE_SIZE + [2] * PAGE_SIZE
    first, second = pool.lease(old, 0), pool.lease(old, 0)
    for lease, pages in ((first, 1), (second, 2)):  # the second lists its last page after the first one's
        pool.grow(lease, pages)
        pool.list_pages(lease, old, pages * PAGE_SIZE)
    pool.release(first)
    pool.grow(third := pool.lease(new, 0), 1)
    pool.list_pages(third, new, PAGE_SIZE)
    assert pool.lease(new, len(new)).pages == third.pages == [0]
