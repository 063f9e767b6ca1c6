"""mla_attention beside both of FlashInfer's backends, on drawn calls. It ends with each band's mean and worst case."""

import drawn_benchmark
from drawn import mla_calls
from mla_drawn import PEERS, Inputs

if __name__ == "__main__":
    drawn_benchmark.run(__doc__, mla_calls, lambda call, peers: Inputs(call).measure(peers), PEERS)
