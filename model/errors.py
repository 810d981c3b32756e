"""The error for a model that cannot work, and the limits on its sizes."""

# Far above any real model, so that a slip of the finger is refused before it is allocated.
LIMITS = {"vocab_size": 2**24, "context": 2**26, "layers": 2**12, "width": 2**17}
LIMITS |= {"mlp_width": 2**21, "heads": 2**12, "head_dim": 2**17}
MOST_TAPS = 64  # of a short convolution


class ModelError(ValueError):
    """A setting that cannot work. The message gives the values that would."""


def require_range(owner: object, name: str, most: int, least: int = 1) -> None:
    """The attribute `name` is None, or a whole number within the bounds."""
    value = getattr(owner, name)
    if value is not None and not least <= value <= most:
        bound = f"{least} or more" if value < least else f"at most {most:,}"
        raise ModelError(f"{name} must be {bound}, not {value:,}")
