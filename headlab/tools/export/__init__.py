"""A model in other tools' formats: a folder for transformers, or a GGUF file for llama.cpp."""
