"""match=params: equal parameters for unlike layouts, so that a gap is not just one of size."""

from dataclasses import replace

from .config import ModelConfig
from .cost import count_parameters
from .errors import ModelError
from .layout import Layout


def match_mha_parameters(config: ModelConfig, unused: int = 0) -> ModelConfig:
    """Resize the MLP so that the total is MHA's at this width, where attention has 4·D² weights."""
    one_head = Layout.parse("mha", config.width, heads=1)
    target = count_parameters(replace(config, **vars(one_head), rope_features=None, qkv_bias=False))
    now = count_parameters(config, unused)
    per_unit = count_parameters(replace(config, mlp_width=config.mlp_width + 1), unused) - now
    exact = config.mlp_width + (target - now) / per_unit
    if exact < 1:
        raise ModelError(
            "match=params cannot work: this attention alone outweighs an MHA layer with its MLP. "
            "Use fewer or smaller heads, or match=none"
        )
    # Matrix products like round sizes. Take the roundest that is within 0.1% of the total.
    widths = [max(1, round(exact / multiple)) * multiple for multiple in (64, 32, 16, 8, 4, 2, 1)]
    close = (width for width in widths if abs(width - exact) * per_unit <= 0.001 * target)
    return replace(config, mlp_width=config.mlp_width if now == target else next(close, widths[-1]))
