"""Transformer-XL, the losses, and the wrapper for a user's model."""

from .interface import LanguageModel, Mems, autocast
from .weights import load_weights
