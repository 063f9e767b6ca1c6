import pytest
import torch

import samebits
from samebits import reference
from support import INF, NAN, assert_same_bits, misaligned


@pytest.mark.parametrize("width", [1, 2, 31, 1000, 8193, 128256])
@pytest.mark.parametrize("ties", [False, True])
def test_matches_the_reference(device, dtype, width, ties):
    logits = (torch.randint(-9, 3, (2, 3, width)) if ties else torch.randn(2, 3, width)).to(dtype)
    logits[1, 1, ::5] = NAN
    want = reference.select(logits)
    assert_same_bits(samebits.select(logits), want)
    out = samebits.RowPick(*(torch.ones(3, 2, dtype=field.dtype).T for field in want))
    assert samebits.select(misaligned(logits), out=out) is out
    assert_same_bits(out, want)


@pytest.mark.parametrize("op", [samebits.select, reference.select])
def test_known_answers(device, dtype, op):
    pick = op(torch.tensor([[1, 7, NAN, 7, 3], [-0.0, -1, 0, -0.0, -2], [-INF, INF, NAN, -INF, -INF]], dtype=dtype))
    assert [field.tolist() for field in pick] == [[7, 0, INF], [3, -1, -INF], [1, 0, 1], [3, 3, 1], [True, False, True]]


def test_bad_logits(device, dtype):
    logits = torch.randn(4, 8193).to(dtype)
    logits[0], logits[1], logits[2] = NAN, -INF, -5
    logits[2, -1] = -1
    pick = samebits.select(logits)
    assert [field[:3].tolist() for field in pick] == [
        [-INF, -INF, -1],
        [-INF, -INF, -5],
        [-1, 0, 8192],
        [-1, 8192, 8192],
        [True, False, False],
    ]
    assert_same_bits([field[3] for field in pick], samebits.select(logits[3]))
