# FineWeb-Edu: its first 100M tokens, unless data.max_tokens is set.
name: fineweb_edu
