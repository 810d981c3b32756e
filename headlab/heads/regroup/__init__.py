"""Fewer KV heads for a trained model. Read methods.py, calibrated.py, merge.py, sensitivity.py."""

from .methods import convert

__all__ = ["convert"]
