"""An engine for offline work on samebits' kernels: its text does not change when a request is batched or drafted."""

from samebits.decoder.decoder import Decoder
from samebits.decoder.drafters import Drafter
from samebits.decoder.results import Generation, GenerationError
from samebits.decoder.stream import Stream

__all__ = ["Decoder", "Drafter", "Generation", "GenerationError", "Stream"]
