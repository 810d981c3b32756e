"""What each attention head does, and models with fewer heads.

Shapes are model/'s, and N: all the heads of a model, layer after layer, as in `head_names`.
"""

from .probes import attention_patterns, head_importance, head_names
from .surgery import remove_heads

__all__ = ["attention_patterns", "head_importance", "head_names", "remove_heads"]
