"""attention beside FlashAttention 3 and FlashInfer, on drawn calls. It ends with each band's mean and worst case."""

from collections.abc import Callable, Sequence

import torch

import drawn_benchmark
from attention_drawn import PEERS, Inputs
from drawn import AttentionCall, attention_calls
from harness import Row


def as_two_calls(inputs: Inputs) -> Callable[[int], object]:
    """A mixed call's decode rows, and then its prompts."""
    decodes = sum(rows == 1 for rows, _ in inputs.call.requests)
    decode, prefill = inputs.ours(slice(decodes)), inputs.ours(slice(decodes, None))
    inputs.checked("samebits in two calls", lambda index: torch.cat([decode(index), prefill(index)]))
    return lambda index: (decode(index), prefill(index))


def measure(call: AttentionCall, peers: Sequence[str]) -> Row:
    inputs = Inputs(call)
    theirs = inputs.peers(peers)
    runs: dict[str, Callable[[int], object]] = {"ours": inputs.checked("samebits", inputs.ours()), **theirs}
    if call.band == "mixed":
        runs["two calls"] = as_two_calls(inputs)
    times = inputs.times(runs)

    row = drawn_benchmark.beside_peers(times, PEERS, peers)
    if "two calls" in times:
        row |= {"two_calls_us": times["two calls"], "over_two_calls": times["ours"] / times["two calls"]}
    return row


if __name__ == "__main__":
    drawn_benchmark.run(__doc__, attention_calls, measure, PEERS)
