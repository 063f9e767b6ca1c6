"""A model's rotary frequencies, with the same bits on every machine.

transformers computes them with torch's `pow` and the C library's `log`, whose last bit follows the CPU and the build.
Here both come from `decimal`, which is software. Every other step is one IEEE operation, rounded to float32 where
transformers rounds, so that the frequencies are those that the model was trained with, but for `pow`'s own error.
"""

import math
from array import array
from collections.abc import Callable, Mapping
from decimal import ROUND_HALF_EVEN, Context, Decimal
from typing import Any, NamedTuple

Parameters = Mapping[str, Any]


class Rotary(NamedTuple):
    inv_freq: tuple[float, ...]
    """One for each pair of a head's rotated elements. Each is a float32 value."""
    attention_factor: float


def layer_config(config: Any, layer_type: str | None) -> Any:
    """The configuration as that kind of layer sees it."""
    return config.per_layer_config[layer_type] if layer_type and getattr(config, "is_heterogeneous", False) else config


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def read_rotary(config: Any, layer_type: str | None = None) -> Rotary:
    """From a transformers configuration. `layer_type` chooses, where each kind of layer has its own parameters."""
    rope = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
    if (kind := rope.get("rope_type")) not in ROPE_TYPES:
        raise ValueError(f"rope_type {kind} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if kind in ("yarn", "longrope") and rope.get("factor") is None:
        rope = {**rope, "factor": config.max_position_embeddings / rope["original_max_position_embeddings"]}
    if kind == "proportional":
        rope = {"factor": 1.0, **rope}
    for name in ("rope_theta", *(() if kind == "default" else ("factor",))):
        if not 0 < rope[name] < math.inf:
            raise ValueError(f"the setting {name} needs to be finite and above 0, got {rope[name]}")
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor") or 1
    size = int(head_size(layer_config(config, layer_type)) * share)
    powers = [_float32(_power(_float32(rope["rope_theta"]), _float32(i / size))) for i in range(0, size, 2)]
    return ROPE_TYPES[kind](rope, powers)


def _default(_: Parameters, powers: list[float]) -> Rotary:
    return Rotary(tuple(_over(1, power) for power in powers), 1.0)


def _linear(rope: Parameters, powers: list[float]) -> Rotary:
    return Rotary(tuple(_over(_over(1, power), rope["factor"]) for power in powers), 1.0)


def _proportional(rope: Parameters, powers: list[float]) -> Rotary:
    """The whole head is paired, and only the fastest pairs turn."""
    turning = int(rope.get("partial_rotary_factor", 1) * len(powers))
    return Rotary(_linear(rope, powers[:turning]).inv_freq + (0.0,) * (len(powers) - turning), 1.0)


def _llama3(rope: Parameters, powers: list[float]) -> Rotary:
    """Long waves are slowed by the factor, short ones are kept, and those between are blended."""
    factor, low, high = rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"]
    context = rope["original_max_position_embeddings"]

    def scaled(frequency: float) -> float:
        wavelength = _times(_over(1, frequency), 2 * math.pi)
        if wavelength > _float32(context / low):
            return _over(frequency, factor)
        if wavelength < _float32(context / high):
            return frequency
        kept = _over(_plus(_times(_over(1, wavelength), context), -low), high - low)
        return _plus(_over(_times(_plus(1, -kept), frequency), factor), _times(kept, frequency))

    return Rotary(tuple(scaled(_over(1, power)) for power in powers), 1.0)


def sharpening(factor: float, strength: float) -> float:
    """What YaRN multiplies q and k by."""
    return 1.0 if factor <= 1 else 0.1 * strength * _log(factor) + 1.0


def _yarn(rope: Parameters, powers: list[float]) -> Rotary:
    """As `_llama3`, but the blend is linear in the pair's index, and attention is sharpened."""
    factor, size = rope["factor"], 2 * len(powers)

    def pair_that_turns(times: float) -> float:
        turns = rope["original_max_position_embeddings"] / (times * 2 * math.pi)
        return size * _log(turns) / (2 * _log(rope["rope_theta"]))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)

    def scaled(pair: int, power: float) -> float:
        kept = _plus(1, -min(max(_over(_plus(pair, -first), (last - first) or 0.001), 0), 1))
        return _plus(_times(_over(1, _times(factor, power)), _plus(1, -kept)), _times(_over(1, power), kept))

    if (attention_factor := rope.get("attention_factor")) is None:
        ours, overall = rope.get("mscale"), rope.get("mscale_all_dim")
        attention_factor = (
            sharpening(factor, ours) / sharpening(factor, overall) if ours and overall else sharpening(factor, 1)
        )
    return Rotary(tuple(scaled(pair, power) for pair, power in enumerate(powers)), float(attention_factor))


def _longrope(rope: Parameters, powers: list[float]) -> Rotary:
    """For texts up to the original length. Longer ones take other factors, for their first tokens too."""
    factors, original = rope["short_factor"], rope["original_max_position_embeddings"]
    if len(factors) != len(powers) or not all(0 < factor < math.inf for factor in factors):
        raise ValueError(f"the setting short_factor needs {len(powers)} numbers above 0")
    if (attention_factor := rope.get("attention_factor")) is None:
        attention_factor = 1.0 if rope["factor"] <= 1 else math.sqrt(1 + _log(rope["factor"]) / _log(original))
    frequencies = (_over(1, _times(factor, power)) for factor, power in zip(factors, powers, strict=True))
    return Rotary(tuple(frequencies), float(attention_factor))


# The other types change their frequencies as a sequence grows, so a row would depend on the rows after it.
ROPE_TYPES: dict[str, Callable[[Parameters, list[float]], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _digits() -> Context:
    """A context of our own, since the thread's is the program's to change."""
    return Context(prec=40, rounding=ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])


def _power(base: float, exponent: float) -> float:
    digits = _digits()
    return float(digits.exp(digits.multiply(digits.ln(Decimal.from_float(base)), Decimal.from_float(exponent))))


def _log(value: float) -> float:
    return float(_digits().ln(Decimal.from_float(value)))


def _float32(value: float) -> float:
    return array("f", [value])[0]


# float64 has over twice float32's digits, so these round as float32's own operations do.
def _plus(a: float, b: float) -> float:
    return _float32(_float32(a) + _float32(b))


def _times(a: float, b: float) -> float:
    return _float32(_float32(a) * _float32(b))


def _over(a: float, b: float) -> float:
    return _float32(_float32(a) / _float32(b))
