"""Layouts in a study differ only in what the user is choosing between.

DeltaNet comes with a short convolution, which alone wins much of a short run. So if one layout has
a convolution, all get it.
"""

from dataclasses import replace

from headlab.model import LayerSpec, Layout, attention_class


def taps(layout: Layout) -> int:
    """The width of its widest convolution. 1 is none."""
    return max(map(layer_taps, layout.pattern))


def layer_taps(spec: LayerSpec) -> int:
    if "conv_width" in attention_class(spec.kind).layer_options():
        return int(spec.options.get("conv_width", 4))
    return int(spec.options.get("conv", 1))


def convolved(layout: Layout, width: int) -> Layout:
    """With a convolution in each layer that can take one. A user's kind may not."""

    def layer(spec: LayerSpec) -> LayerSpec:
        takes_one = "conv" in attention_class(spec.kind).layer_options()
        return replace(spec, options={"conv": width, **spec.options}) if takes_one else spec

    return replace(layout, pattern=tuple(map(layer, layout.pattern)))


def with_controls(layouts: list[Layout]) -> list[Layout]:
    """Unchanged if two differ by the convolution alone, since then it is what is being chosen."""
    if (widest := max(map(taps, layouts), default=1)) == 1:
        return layouts
    matched = [convolved(layout, widest) for layout in layouts]
    return matched if len(set(matched)) == len(set(layouts)) else layouts


def lack_control(layouts: list[Layout]) -> list[Layout]:
    """Those without the convolution of the others: not given it, or unable to take it."""
    matched, widest = with_controls(layouts), max(map(taps, layouts), default=1)
    unable = [each for each in layouts if widest > 1 and taps(convolved(each, widest)) == 1]
    return [each for each in layouts if each not in matched or each in unable]
