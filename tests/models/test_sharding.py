"""Ranks are threads here, so that every family can be tried quickly."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from samebits import Decoder
from samebits.models.blocks import CacheSize, GatedMlp, PassInputs, Recurrence
from samebits.models.sharding import Rank, shard
from support import assert_same_bits, ints
from tiny_models import FAMILIES, random_ids, tiny_model


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith(("deepseek", "gemma4"))])
def test_ranks_give_the_bits_of_one_device(device, family, ranks):
    """4 ranks share 2 KV heads, and neither the vocabulary nor the MLP divides evenly."""
    model = tiny_model(family, hidden_size=128, num_attention_heads=8, intermediate_size=137).bfloat16()
    ids, shares, barrier = random_ids(30), [None] * ranks, threading.Barrier(ranks, timeout=60)
    whole = Decoder.from_transformers(model, "cpu")._model
    inputs = PassInputs(
        ints(ids),
        torch.arange(30),
        torch.arange(30),
        ints([0, 30]),
        ints([30]),
        recurrence=Recurrence(ints([0]), ints([0])),
    )

    def logits(number):
        def gather(own):
            shares[number] = own
            barrier.wait()
            joined = torch.cat(shares, 1)
            barrier.wait()
            return joined

        own = shard(whole, Rank(number, ranks, gather, device))
        assert len(own.layers[0].attention.out.weight) == 128 // ranks
        if isinstance(whole.layers[0].mlp, GatedMlp):
            assert own.layers[0].mlp.down.weight.shape == (128 // ranks, 137)
        return own.head(own.forward(inputs, own.new_cache(CacheSize(1, 32))))

    want = Decoder.from_transformers(model, device).logits(ids)
    with ThreadPoolExecutor(ranks) as pool:
        for got in pool.map(logits, range(ranks)):
            assert_same_bits(got, want)
