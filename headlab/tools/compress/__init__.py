"""A smaller cache for a trained model. Read search.py, compressor.py, latent.py and bits.py."""
