"""Tuned ways to compute what the rest of model/ defines. Skip them on a first reading."""
