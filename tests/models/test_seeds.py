"""The key that a seed and a prompt give `sample`."""

import pytest

from samebits.models.seeds import sampling_key


# From `printf BYTES | b2sum -l 64`.
@pytest.mark.parametrize(
    ("seed", "prompt", "digest"),
    [
        (0, [5, 6, 7, 8], "5d3d504005688b45"),
        (1, [128255], "8302eaf9455f5834"),
        (-1, [0], "42eb617148bdcd01"),
        (2**64 - 1, [0], "42eb617148bdcd01"),
    ],
)
def test_known_keys(seed, prompt, digest):
    assert sampling_key(seed, prompt).to_bytes(8, "little", signed=True).hex() == digest
