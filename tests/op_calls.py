"""One good call of every op. An entry here puts an op through all of contracts/test_pytorch.py."""

from pathlib import Path

import torch

from support import ints

SCHEMAS = (Path(__file__).parent / "contracts" / "schemas.txt").read_text().splitlines()
OP_NAMES = [schema.removeprefix("samebits::").partition("(")[0] for schema in SCHEMAS]


def halves(*shape):
    return torch.randn(shape).half()


def kv_cache(keys):
    return {"k_cache": halves(2, 2, keys, 16), "v_cache": halves(2, 2, keys, 16)}


# The wrapper's arguments for `n` rows and a cache of `keys` slots. Nothing but tensors may depend on the two.
CALLS = {
    "add_rmsnorm": lambda n, keys: {"residual": halves(n, 48), "x": halves(n, 48), "weight": halves(48)},
    "attention": lambda n, keys: {
        "q": halves(2, 4, n, 16), **kv_cache(keys), "seq_lens": ints([keys, n]), "window": 70, "return_lse": True,
    },
    "candidate_head": lambda n, keys: {
        "hidden": halves(n, 64), "down": halves(32, 64), "up": halves(500, 32), "lm_head": halves(500, 64),
        "num_candidates": 8,
    },
    "embed": lambda n, keys: {"table": halves(50, 48), "ids": torch.randint(50, (n,))},
    "gated_silu": lambda n, keys: {"gate": halves(n, 48), "up": halves(n, 48)},
    "kv_accept": lambda n, keys: {**kv_cache(keys), "starts": ints([0, n]), "path": ints([[0, 2, 5], [1, -1, -1]])},
    "kv_write": lambda n, keys: {
        **kv_cache(keys), "k": halves(2, 2, n, 16), "v": halves(2, 2, n, 16), "positions": ints([0, keys - n]),
    },
    "linear": lambda n, keys: {"x": halves(n, 48), "weight": halves(24, 48), "bias": halves(24)},
    "log_probs": lambda n, keys: {"logits": halves(n, 500), "ids": torch.randint(500, (n,)), "temperature": 0.7},
    "merge_attention": lambda n, keys: {"outs": halves(3, 2, 4, n, 16), "lses": torch.randn(3, 2, 4, n)},
    "mla_attention": lambda n, keys: {
        "q": halves(2, 4, n, 576), "kv_cache": halves(2, keys, 576), "seq_lens": ints([keys, n]), "scale": 0.04,
        "return_lse": True,
    },
    "mla_write": lambda n, keys: {
        "kv_cache": halves(2, keys, 576), "content": halves(2, n, 512), "rotary": halves(2, n, 64),
        "positions": ints([0, keys - n]),
    },
    "rmsnorm": lambda n, keys: {"x": halves(n, 48), "weight": halves(48)},
    "rope": lambda n, keys: {"x": halves(2, 4, n, 16), "positions": ints([0, keys]), "inv_freq": torch.rand(8)},
    "rope_kv_write": lambda n, keys: {
        **kv_cache(keys), "q": halves(2, 4, n, 16), "k": halves(2, 2, n, 16), "v": halves(2, 2, n, 16),
        "positions": ints([0, keys - n]), "inv_freq": torch.rand(8), "k_weight": halves(16),
    },
    "sample": lambda n, keys: {
        "logits": halves(n, 500), "seeds": torch.randint(keys, (n,)), "positions": torch.randint(keys, (n,)),
        "temperature": torch.rand(n), "top_k": 40, "top_p": 0.9,
    },
    "select": lambda n, keys: {"logits": halves(n, 500)},
}  # fmt: skip
