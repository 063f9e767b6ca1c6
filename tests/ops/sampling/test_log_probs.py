import pytest
import torch

import samebits
from samebits import reference
from support import INF, NAN, assert_same_bits, ints, misaligned


@pytest.mark.parametrize("width", [1, 2, 31, 1000, 8193, 128_256])
@pytest.mark.parametrize("temperature", [1.0, 0.3, 50.0])
def test_matches_float64(device, dtype, width, temperature):
    logits = (3 * torch.randn(2, 3, width) + 20).to(dtype)
    ids = torch.cat([torch.randint(0, width, (2, 3, 40)), logits.argmax(-1, keepdim=True)], -1)
    exact = (logits.double() / temperature).log_softmax(-1).gather(-1, ids)
    torch.testing.assert_close(reference.log_probs(logits.double(), ids, temperature=temperature), exact)
    got = samebits.log_probs(logits, ids, temperature=temperature)
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), exact, atol=5e-7, rtol=5e-7)


def test_a_row_is_the_same_in_any_batch_and_layout(device, dtype):
    """On a GPU, these batch sizes give a row 8, 4, 2 and 1 blocks."""
    rows, width = 140, 33_003
    logits, ids, heat = torch.randn(rows, width).to(dtype), torch.randint(0, width, (rows, 3)), torch.rand(rows) + 0.5
    alone = torch.stack([samebits.log_probs(logits[i], ids[i], temperature=heat[i].item()) for i in range(rows)])
    for count in (3, 20, 50, rows):
        some = torch.randperm(rows)[:count]
        view, out = misaligned(logits[some]), torch.zeros(count, 2)
        assert_same_bits(samebits.log_probs(view, ids[some].T.contiguous().T, temperature=heat[some]), alone[some])
        samebits.log_probs(view, ids[some].int()[:, 1], temperature=heat[some], out=out[:, 0])
        assert_same_bits(out[:, 0], alone[some, 1])
        assert (out[:, 1] == 0).all()


def test_the_columns_order_changes_no_bit(device, dtype):
    logits, order = torch.randn(20_000).to(dtype), torch.randperm(20_000)
    assert_same_bits(samebits.log_probs(logits[order], order.argsort()), samebits.log_probs(logits, order.sort()[0]))


@pytest.mark.parametrize("op", [samebits.log_probs, reference.log_probs])
def test_padding_bad_ids_and_bad_rows(device, dtype, op):
    good = [5, -INF]
    logits = torch.tensor([good, [NAN, 1], [INF, 1], [-INF, -INF], good, good], dtype=dtype)
    got = op(logits, ints([0, 1, 2, -1]).expand(6, 4), temperature=torch.tensor([1, 1, 1, 1, 0, -1.0]))
    want = torch.tensor([[0, -INF, -INF, 0]] + [[NAN, NAN, NAN, 0]] * 5)
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)
