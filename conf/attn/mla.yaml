# Multi-head latent attention: the cache holds one latent and one rotary key.
kind: mla
latent_dim: null  # what makes the cache as large as the default GQA's
rope_dim: null  # half of head_dim
