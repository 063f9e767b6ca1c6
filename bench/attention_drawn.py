"""A drawn attention call on the GPU: its inputs, and the kernels that take them.

To try a schedule beside the peers:

    inputs = Inputs(call)
    print(inputs.times(inputs.peers() | {"split": inputs.checked("split", inputs.ours(schedule="split"))}))
"""

from functools import partial
from typing import Any

from torch import Tensor

import samebits
from attention_peers import FLASH3_FORMS, ints, offsets, ragged_flash3, ragged_flashinfer
from checked_inputs import PagedInputs, Peers, Run
from drawn import AttentionCall

PEERS: Peers = {
    "flash3": {f"flash3 {form}": partial(ragged_flash3, form) for form in FLASH3_FORMS},
    "flashinfer_fa2": {"flashinfer fa2": partial(ragged_flashinfer, "fa2")},
    "flashinfer_fa3": {"flashinfer fa3": partial(ragged_flashinfer, "fa3")},
}


class Inputs(PagedInputs):
    """Sets of `q [rows, Hq, D]` and of two caches `[pages, 16, Hkv, D]`, with one table of shuffled pages."""

    PAGE, PEERS = 16, PEERS

    def __init__(self, call: AttentionCall) -> None:
        super().__init__(call, caches=2, scale=call.head_dim**-0.5)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._q[index], self._caches[index, 0], self._caches[index, 1]

    def ours(self, requests: slice = slice(None), **options: Any) -> Run:
        """samebits.attention with these options, of the whole call or of some neighbouring requests."""
        first, end, _ = requests.indices(len(self._rows))
        rows = slice(self._row_starts[first], self._row_starts[end])
        lens, row_offsets = ints(self._keys[requests]), offsets(self._rows[requests])
        table = self.block_table[requests, : max(self._pages[requests])].contiguous()
        q, caches = self._q[:, None, rows].transpose(2, 3), self._caches.transpose(3, 4)

        def run(index: int) -> Tensor:
            k, v = caches[index]
            out: Tensor = samebits.attention(
                q[index], k, v, lens, block_table=table, row_offsets=row_offsets, **options
            )
            return out[0].transpose(0, 1)

        return run

    def _keys_and_values(self) -> tuple[Tensor, Tensor]:
        return self[0][1:]
