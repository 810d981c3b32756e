"""Fewer KV heads for a trained model. Read methods.py, calibrated.py, merge.py, sensitivity.py."""
