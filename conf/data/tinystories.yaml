# TinyStories: its first 50M tokens, unless data.max_tokens is set.
name: tinystories
