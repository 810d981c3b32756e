"""Models in other tools' formats: Hugging Face in and out, GGUF out."""

from .importing import load_pretrained

__all__ = ["load_pretrained"]
