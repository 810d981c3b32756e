"""Give a model a quantised cache, with or without calibration. model/quantise.py has the format."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headlab.model import GPT, Bits, ModelConfig, ModelError, Span, linear_cross_entropy, skeleton
from headlab.model.quantise import Codec, mixing

Fit = dict[str, Tensor]  # a codec's centre, basis and inverse; for a model, by their saved names
DAMPING = 0.3  # of the mean eigenvalue, since other texts use other directions
OUTLIER = 4  # times the size of a head's median channel
MOST_EXCESS = 3  # how many times outliers may enlarge the error of rounding to 4 bits or fewer
NOISE_TOKENS = 256
TINY = 1e-30


def with_cache_bits(model: GPT, bits: Bits | list[Bits], calibration: Fit | None = None) -> GPT:
    """The model, on the same weights, with a cache of `bits`: a number, (K, V), or a list by layer.

    16 is no quantisation. A layer's fit comes from `calibration`, or else from the model, or else
    from noise. With no `calibration` at all nobody measures the loss, so too few bits are refused.
    """
    config = replace(model.config, cache_bits=tuple(bits) if isinstance(bits, list) else (bits,))
    made, given = skeleton(config), {**model.state_dict(), **(calibration or {})}
    weights = {name: given[name] for name in made.state_dict() if name in given}
    for prefix, codec in codecs(made).items():
        new = Codec(len(codec.basis), codec.features, codec.bits)
        for name, value in new.named_buffers(prefix):
            # The fit serves any number of bits. The tables of levels are whole numbers, and do not.
            value = given.get(name, value) if value.is_floating_point() else value
            weights[name] = value.to(model.head_weight.device)
    made = GPT.from_weights(config, weights)
    for layer, attention in enumerate(made.attentions):
        if attention.quantiser and f"blocks.{layer}.attn.quantiser.0.basis" not in given:
            fit_to_noise(made, layer, strict=calibration is None)
    return made.train(model.training)


def codecs(model: nn.Module) -> dict[str, Codec]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Codec)}


@torch.enable_grad()
def trace(module: nn.Module, loss: Callable[[], Tensor]) -> dict[Codec, tuple[Tensor, Tensor]]:
    """Compute `loss` with no rounding. Gives each codec's vectors (B, G, T, n) and gradients."""
    seen: dict[Codec, Tensor] = {}

    def keep(codec: Codec, arguments: tuple[Tensor], _rounded: Tensor) -> Tensor:
        seen[codec] = arguments[0].clone().requires_grad_()
        return seen[codec]

    with ExitStack() as hooks:
        for codec in codecs(module).values():
            hooks.enter_context(codec.register_forward_hook(keep))
        total = loss()
    if seen:
        total.backward(inputs=list(seen.values()))
    return {codec: (x.detach(), x.grad) for codec, x in seen.items() if x.grad is not None}


def fit_to_noise(model: GPT, layer: int, strict: bool) -> None:
    """With no text: biases and gains make some channels huge, and a pass over noise shows which."""
    block: Any = model.blocks[layer]
    attention, config, device = block.attn, model.config, model.head_weight.device
    length = min(NOISE_TOKENS, config.context)
    shape = 2, NOISE_TOKENS // length, length, config.width
    noise, reader = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    # RoPE turns the tokens as if they lay all over the context.
    slots = torch.arange(length, device=device)[None]
    _, rotations = model.inputs(slots * 0, slots * config.context // length)
    span = Span(slots, length, 0, rotations[attention.rotary_dim])
    try:
        found = trace(block, lambda: (attention(block.attn_norm(noise), span, None) * reader).sum())
    except AttributeError:  # it wants more of a state than `extend`
        found = {}
    if not found:  # it would be evaluated with no rounding, and decode with it
        raise ModelError(
            f"attn={attention.kind} cannot be quantised, since it does not attend over what "
            "state.extend returns. Change its mix, or leave out --cache-bits"
        )
    for codec, pair in found.items():
        x, g = (t.transpose(0, 1).flatten(1, 2).cpu().double() for t in pair)  # (G, tokens, n)
        spread, felt = x.var(1, correction=0), g.square().mean(1)
        fit = fitted(x.mean(1, keepdim=True), spread.diag_embed(), felt.diag_embed())
        codec.load_state_dict(fit, strict=False)
        # No scaling helps a channel that is both large and much felt: all share its error.
        harm = (spread * felt).sqrt()
        excess = (harm.mean(1) / harm.median(1).values).nan_to_num(1, 1).mean()
        if strict and excess > MOST_EXCESS * max(1, 2 ** (codec.bits - 4)):
            raise ModelError(
                f"a few channels of layer {layer}'s cache are so large that rounding to "
                f"{codec.bits} bits would drown the rest. Give more --cache-bits, or use "
                "`convert --ratio`, which fits the format to a text and measures the loss"
            )


def fitted(centre: Tensor, spread: Tensor, sensitivity: Tensor) -> Fit:
    """From the covariance of the vectors, and the second moment of what reads them, (G, n, n).

    Rounding adds noise in proportion to a stored vector's length. It costs least where the two
    moments are equal, and the mixing then gives all of the stored features about one size.
    """
    # Outlier channels are scaled back first, or they would set a damping that drowns the rest.
    size = (spread.diagonal(0, 1, 2).abs() + TINY) / (sensitivity.diagonal(0, 1, 2) + TINY)
    size = (size / size.median(1, keepdim=True).values).pow(0.25).clamp(1e-3, 1e3)  # for fp16
    size = size.where((size > OUTLIER) | (size < 1 / OUTLIER), 1.0)[..., None]
    root = torch.linalg.cholesky(damped(sensitivity * size * size.mT))
    values, vectors = torch.linalg.eigh(root.mT @ damped(spread / size / size.mT) @ root)
    basis = root @ (vectors * values[:, None] ** -0.25) @ mixing(root.size(-1)).double() / size
    return {"centre": centre.float(), "basis": basis.float(), "inverse": basis.inverse().float()}


def damped(moment: Tensor) -> Tensor:
    size = moment.diagonal(0, 1, 2).mean(1).clamp(min=TINY)[:, None, None]
    return moment / size + DAMPING * torch.eye(moment.size(-1))


class Moments:
    """Sums over one codec's vectors x and the loss's gradients g in them, for each KV head."""

    x = xx = gg = weight = torch.zeros(())

    def add(self, x: Tensor, g: Tensor) -> None:
        """A vector's rounding costs |x - centre|² |g|², so each moment is weighted by the other."""
        x, g = x.cpu(), g.cpu()  # one window, (G, T, n)
        weight = g.square().sum(-1, keepdim=True)
        weighted, total = (x * weight).sum(1, keepdim=True), weight.sum(1, keepdim=True)
        self.x = self.x + weighted
        self.weight = self.weight + total
        self.xx = self.xx + x.mT @ (x * weight)
        self.gg = self.gg + g.mT @ (g * (x - weighted / (total + TINY)).square().sum(-1, True))

    def fit(self) -> Fit:
        weight = self.weight.double() + TINY
        centre = self.x / weight
        return fitted(centre, self.xx / weight - centre.mT @ centre, self.gg.double())


def placed(config: ModelConfig, rows: int, length: int) -> Tensor:
    """Positions (rows, length) for windows, all over the context and most near its start.

    RoPE turns the keys' centre, so a fit to the first positions alone would do harm at later ones.
    """
    room = config.context - length if config.rotary_dim else 0
    return (room * torch.linspace(0, 1, rows) ** 3).long()[:, None] + torch.arange(length)


def calibrate(model: GPT, windows: Tensor) -> Fit:
    """For any choice of bits, from a forward and a backward pass over ids (8 or more, T + 1)."""
    probe = with_cache_bits(model, 8, {}).eval().requires_grad_(False)
    moments: dict[Codec, Moments] = {}
    length = windows.size(1) - 1

    def loss(ids: Tensor, positions: Tensor) -> Tensor:
        x = probe.features(ids[None, :-1], None, Span(positions[None].to(ids), length, 0))
        return linear_cross_entropy(probe.norm(x), probe.head_weight, ids[1:], 0.0)[0]

    rows = windows.to(model.head_weight.device), placed(model.config, len(windows), length)
    for row in zip(*rows, strict=True):
        for codec, (x, g) in trace(probe, partial(loss, *row)).items():
            moments.setdefault(codec, Moments()).add(x[0], g[0])
    for codec, sums in moments.items():
        codec.load_state_dict(sums.fit(), strict=False, assign=True)  # not into `model`'s own
    return {name: value for name, value in probe.state_dict().items() if ".quantiser." in name}
