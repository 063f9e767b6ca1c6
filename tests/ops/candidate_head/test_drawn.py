"""candidate_head, on drawn calls."""

import torch

from drawing import drawn
from head_support import FORMS, integer_head, random_head
from host_calls import run_on
from samebits import reference
from support import assert_same_bits


def draw_sizes(draw, device):
    """A GPU runs the pilot from about 17,000 tokens."""
    dtype, vocab = draw.dtype(), draw.size("vocabulary", 1, 24_000)
    width = 8 * draw.size("hidden size / 8", 2, min(160, 600_000 // (8 * vocab)))
    rank = 16 * draw.size("rank / 16", 1, min(width, 300) // 16) if width % 16 or draw.flag("projected") else None
    return {
        "rows": draw.size("rows", 1, 140), "width": width, "vocab": vocab, "rank": rank,
        "candidates": draw.size("candidates", 1, min(vocab, 256)), "form": draw.choice("form", *FORMS),
        "dtype": torch.float16 if dtype == torch.float32 and device.type == "cuda" else dtype,
    }  # fmt: skip


def check_some_rows(draw, device, head):
    """Runs all the rows, and a few in another order, layout and workspace. Returns those few and their results."""
    result = run_on(device, "candidate_head", head.call())
    some = torch.randperm(len(head.hidden))[: draw.size("rows alone", 1, min(40, 40_000 // len(head.up)))]
    few, want = head.rows(some), [part[some] for part in result]
    plan = few.plan(device)
    spare = (plan.workspace_bytes - plan.min_workspace_bytes) * draw.integer("eighths of the workspace", 0, 8) // 8
    call = few.call()
    call |= draw.layout({name: value for name, value in call.items() if name != "up_scale"}, aligned=True)
    call["workspace"] = torch.full((plan.min_workspace_bytes + spare,), 0xFF, dtype=torch.uint8)
    assert_same_bits(run_on(device, "candidate_head", call), want, "for some rows")
    return few, want


@drawn(percent=4)
def test_exact_scores_give_the_references_ids(draw, device):
    few, (ids, log_probs) = check_some_rows(draw, device, integer_head(**draw_sizes(draw, device)))
    want_ids, want_log_probs = few.run(reference.candidate_head)
    assert torch.equal(ids, want_ids)
    torch.testing.assert_close(log_probs, want_log_probs, rtol=1e-6, atol=2e-6)


@drawn(percent=3)
def test_random_scores(draw, device):
    few, (ids, log_probs) = check_some_rows(draw, device, random_head(**draw_sizes(draw, device)))
    assert (ids.sort().values.diff() > 0).all()
    exact = (few.hidden.double() @ few.lm_head.double().T).gather(1, ids.long()).log_softmax(1)
    assert (log_probs - exact).abs().max() < 1e-5
    assert (log_probs.diff() <= 0).all()
