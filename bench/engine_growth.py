"""How the engine's time and memory grow with the prompts. The model is tiny, so that the host's work shows."""

import random
import time
import tracemalloc
from functools import partial

import transformers

import samebits
from harness import Benchmark, Case, Row
from timing import machine


def measure(count: int, device: str) -> Row:
    """Prompts have 8 to 64 tokens, and get 4 to 28 more. The time is the least of three calls'."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, eos_token_id=None, **sizes))
    decoder, rng = samebits.Decoder.from_transformers(model, device, copy=True), random.Random(0)
    prompts = [[rng.randrange(512) for _ in range(rng.randint(8, 64))] for _ in range(count)]
    budgets, times = [rng.randint(4, 28) for _ in prompts], []
    for _ in range(3):
        start = time.perf_counter()
        decoder.generate(prompts, budgets, temperature=1.0)
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    decoder.generate(prompts, budgets, temperature=1.0)
    python_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [space] = decoder._engine.workspaces._idle
    return {"seconds": min(times), "python_mb": python_bytes / 1e6, "pages": space.rounds.pages}


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--device", default="cpu")
    arguments = benchmark.parse_args()
    cases = (Case({"prompts": count}, partial(measure, count, arguments.device)) for count in (1000, 10_000))
    benchmark.run(cases, arguments, partial(machine, device="CPU" if arguments.device == "cpu" else ""))


if __name__ == "__main__":
    main()
