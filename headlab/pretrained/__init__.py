"""Reads models that are in Hugging Face's format."""

from .importing import load_pretrained
from .source import read_config

__all__ = ["load_pretrained", "read_config"]
