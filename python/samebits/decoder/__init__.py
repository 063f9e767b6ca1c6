"""A Llama-family decoder on samebits' kernels: its text does not change when a request is batched or drafted."""

from samebits.decoder.decoder import Decoder
from samebits.decoder.drafters import Drafter
from samebits.decoder.generate import Generation

__all__ = ["Decoder", "Drafter", "Generation"]
