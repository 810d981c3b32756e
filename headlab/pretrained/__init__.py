"""Models in other tools' formats: Hugging Face in and out, GGUF out."""

from .gguf_export import export_gguf
from .hf_export import export_huggingface
from .importing import load_pretrained
from .source import read_config

__all__ = ["export_gguf", "export_huggingface", "load_pretrained", "read_config"]
