"""A model in other tools' formats: a folder for transformers, or a GGUF file for llama.cpp."""

from .gguf import export_gguf
from .huggingface import export_huggingface

__all__ = ["export_gguf", "export_huggingface"]
