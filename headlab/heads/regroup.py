"""The public name of `convert`, which lives in headlab.compress.regroup."""

from headlab.compress.regroup.methods import convert

__all__ = ["convert"]
