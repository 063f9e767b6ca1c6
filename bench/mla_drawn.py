"""A drawn MLA call on the GPU: its inputs, and the kernels that take them.

To try a schedule beside the peers:

    inputs = Inputs(call)
    print(inputs.times(inputs.peers() | {"split": inputs.checked("split", inputs.ours(schedule="split"))}))
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

import samebits
from attention_peers import flashinfer_mla, ints, offsets
from checked_inputs import PagedInputs, Peers, Run
from drawn import MLA_CONTENT, AttentionCall
from drawn_benchmark import beside_peers

SCALE = 192**-0.5
PEERS: Peers = {
    f"flashinfer_{backend}": {f"flashinfer {backend}": partial(flashinfer_mla, backend, SCALE)}
    for backend in ("fa2", "fa3")
}


def attend(q: Tensor, cache: Tensor, **options: Any) -> Tensor:
    """`q [B, H, n, 576]` in, and `[B, n, H, 512]` out."""
    out: Tensor = samebits.mla_attention(q, cache, scale=SCALE, **options)
    return out.transpose(1, 2)


class Inputs(PagedInputs):
    """Sets of `q [rows, H, 576]` and of a cache `[pages, 64, 576]`, with one block table."""

    PAGE, PEERS = 64, PEERS

    def __init__(self, call: AttentionCall, shuffled: bool = True) -> None:
        super().__init__(call, caches=1, scale=SCALE, shuffled=shuffled)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._q[index], self._caches[index, 0, :, :, 0]

    def ours(self, **options: Any) -> Run:
        """samebits.mla_attention with these options, as one ragged call."""
        run = self._in_batches(1, row_offsets=offsets(self._rows), **options)
        return lambda index: run(index)[0]

    def measure(self, peers: Sequence[str], **options: Any) -> dict[str, object]:
        """The columns of our time, with these options, beside these peers."""
        runs = {"ours": self.checked("samebits", self.ours(**options)), **self.peers(peers)}
        return beside_peers(self.times(runs), PEERS, peers)

    def _in_batches(self, batch: int, **options: Any) -> Run:
        """With the rows of `q` divided evenly along its batch axis."""
        q, caches = self._q.unflatten(1, (batch, -1)).transpose(2, 3), self._caches[:, 0, :, :, 0]
        lens = ints(self._keys)
        return lambda index: attend(q[index], caches[index], seq_lens=lens, block_table=self.block_table, **options)

    def _keys_and_values(self) -> tuple[Tensor, Tensor]:
        return self._caches[0, 0], self._caches[0, 0, ..., :MLA_CONTENT]
