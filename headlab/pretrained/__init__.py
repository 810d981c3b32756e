"""Reads models that are in Hugging Face's format."""
