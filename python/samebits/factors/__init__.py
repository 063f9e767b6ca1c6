"""Factors for the candidate head: fitting them to a model, measuring them, storing them and running them."""

from samebits.factors.file import Factors
from samebits.factors.fit import fit_factors
from samebits.factors.module import CandidateHead
from samebits.factors.pipeline import factorize
from samebits.factors.recall import Recall, measure_recall

__all__ = ["CandidateHead", "Factors", "Recall", "factorize", "fit_factors", "measure_recall"]
