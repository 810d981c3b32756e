"""A smaller cache for a trained model. Read search.py, statistics.py, latent.py and bits.py."""
