"""Reads models that are in Hugging Face's format."""

from .importing import describe_pretrained, load_pretrained
from .source import read_config

__all__ = ["describe_pretrained", "load_pretrained", "read_config"]
