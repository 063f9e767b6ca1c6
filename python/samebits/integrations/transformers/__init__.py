"""Runs transformers' own models on samebits' kernels."""

from samebits.models.checkpoint import import_extra

import_extra("transformers")

from samebits.integrations.transformers._attention import register  # noqa: E402
from samebits.integrations.transformers._patch import patch, unpatch  # noqa: E402

__all__ = ["patch", "register", "unpatch"]
