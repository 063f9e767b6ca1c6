"""What quantised weights cost in perplexity, and what they save in memory and in the bytes that a step reads.

The text is from the Python language reference, which comes with Python as `pydoc_data`.
"""

import platform
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import samebits
from harness import Benchmark, Case, Row
from timing import machine

TOPICS, WINDOWS, WINDOW = ("execmodel", "objects", "types"), 4, 1024
FORMS: dict[str, dict[str, Any] | None] = {
    "bfloat16": None,
    "float8": {"format": "float8"},
    "int4": {"format": "int4"},
    "int4_in_groups_of_32": {"format": "int4", "group_size": 32},
    "int4_without_zero_points": {"format": "int4", "zero_points": False},
}
LAYERS_AND_HEADS = [*((form, "bfloat16") for form in FORMS), ("float8", "float8"), ("int4", "float8"), ("int4", "int4")]


def round_in_place(module: torch.nn.Linear, form: str) -> int:
    """Gives the module its dequantised weight, which has the quantised one's bits. Returns the bytes of the latter."""
    if (options := FORMS[form]) is None:
        return module.weight.nbytes
    quantized = samebits.quantize(module.weight, **options)
    module.weight = torch.nn.Parameter(quantized.dequantize())
    return quantized.nbytes


def measure(layers: str, head: str, name: str, device: str) -> Row:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    matrices = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
    read = sum(round_in_place(module, layers) for module in matrices) + round_in_place(model.lm_head, head)
    embedding = model.model.embed_tokens.weight
    held = read + (0 if model.lm_head.weight is embedding else embedding.nbytes)

    text = " ".join(" ".join(topics[topic] for topic in TOPICS).split())
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    windows = torch.tensor(ids[: WINDOWS * WINDOW], device=device).view(WINDOWS, WINDOW)
    decoder = samebits.Decoder.from_transformers(model)
    scores = torch.cat([samebits.log_probs(decoder.logits(window[:-1].tolist()), window[1:]) for window in windows])
    perplexity = float(scores.double().mean().neg().exp())
    return {"tokens": len(scores), "perplexity": perplexity, "held_mb": held / 1e6, "read_mb": read / 1e6}


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    benchmark.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = benchmark.parse_args()
    cases = (
        Case({"layers": layers, "head": head}, partial(measure, layers, head, arguments.model, arguments.device))
        for layers, head in LAYERS_AND_HEADS
    )
    device = "CPU" if arguments.device == "cpu" else ""
    benchmark.run(cases, arguments, partial(machine, f"the text of Python {platform.python_version()}", device=device))


if __name__ == "__main__":
    main()
