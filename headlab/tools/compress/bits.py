"""Give a model a quantised cache, with or without calibration. model/quantise.py has the format."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from headlab.model import (
    GPT,
    Bits,
    GroupedAttention,
    ModelError,
    Span,
    linear_cross_entropy,
    skeleton,
)
from headlab.model.quantise import Codec, mixing

Calibration = Mapping[str, Tensor]  # each codec's centre, basis and inverse, by their saved names
FITTED = ("centre", "basis", "inverse")
DAMPING = 0.3  # of the mean eigenvalue, since other texts use other directions
NOISE_ROWS = 256


def with_cache_bits(
    model: GPT, bits: Bits | list[Bits], calibration: Calibration | None = None
) -> GPT:
    """The model, on the same weights, with a cache of `bits`: a number, (K, V), or a list by layer.

    16 is no quantisation. Without `calibration`, the model keeps any that it has.
    """
    config = replace(model.config, cache_bits=tuple(bits) if isinstance(bits, list) else (bits,))
    made, given = skeleton(config), {**model.state_dict(), **(calibration or {})}
    weights = {name: given[name] for name in made.state_dict() if name in given}
    for prefix, codec in codecs(made).items():
        values = Codec(len(codec.basis), codec.features, codec.bits).state_dict()
        if f"{prefix}.basis" in given:
            values |= {name: given[f"{prefix}.{name}"] for name in FITTED}
        elif prefix.endswith(".0"):
            values |= guess_keys(model, int(prefix.split(".")[1]))
        weights |= {f"{prefix}.{k}": v.to(model.head_weight.device) for k, v in values.items()}
    made = GPT.from_weights(config, weights)
    if not config.kinds <= {"grouped", "latent", "lowrank"}:
        require_rounding(made)
    return made.train(model.training)


@torch.no_grad()
def require_rounding(model: GPT) -> None:
    """A plugin that went past `extend` would be evaluated with no rounding, and decode with it."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=model.head_weight.device)
    x, rotations = model.inputs(ids, ids)
    poisoned = SimpleNamespace(extend=lambda _, *parts: tuple(part * torch.nan for part in parts))
    for attention in (attention for attention in model.attentions if attention.quantiser):
        with suppress(AttributeError):  # it wants more of a state than `extend`
            if (
                attention.mix(x, Span(ids, 1, 0, rotations[attention.rotary_dim]), poisoned)
                .isnan()
                .any()
            ):
                continue
        raise ModelError(
            f"attn={attention.kind} cannot be quantised, since it does not attend over what "
            "state.extend returns. Change its mix, or leave out --cache-bits"
        )


def codecs(model: GPT) -> dict[str, Codec]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Codec)}


@torch.no_grad()
def guess_keys(model: GPT, layer: int) -> dict[str, Tensor]:
    """With no text: biases and gains make some channels of a key huge, and noise shows which."""
    attention, weight = model.attentions[layer], model.head_weight
    if not isinstance(attention, GroupedAttention):
        return {}
    noise = torch.randn(1, NOISE_ROWS, weight.size(1), generator=torch.Generator().manual_seed(0))
    positions = torch.linspace(0, model.config.context - 1, NOISE_ROWS).long().to(weight.device)
    rotation = model.inputs(positions[None] * 0, positions[None])[1][attention.rotary_dim]
    x = model.blocks[layer].get_submodule("attn_norm")(noise.to(weight))
    q, k, _ = (part[0].cpu().double() for part in attention.project(x, rotation))
    power = torch.stack([group.square().mean((0, 1)) for group in q.split(list(attention.groups))])
    return fitted(k.mean(1, keepdim=True), k.var(1).diag_embed(), power.diag_embed())


def fitted(centre: Tensor, spread: Tensor, sensitivity: Tensor) -> dict[str, Tensor]:
    """From the covariance of the vectors, and the second moment of what reads them, (G, n, n).

    Rounding adds noise in proportion to a stored vector's length. It costs least where the two
    moments are equal, and the mixing then gives all of the stored features about one size.
    """
    root = torch.linalg.cholesky(damped(sensitivity))
    values, vectors = torch.linalg.eigh(root.mT @ damped(spread) @ root)
    basis = root @ (vectors * values[:, None] ** -0.25) @ mixing(root.size(-1)).double()
    return {"centre": centre.float(), "basis": basis.float(), "inverse": basis.inverse().float()}


def damped(moment: Tensor) -> Tensor:
    size = moment.diagonal(dim1=1, dim2=2).mean(-1).clamp(min=1e-30)[:, None, None]
    return moment / size + DAMPING * torch.eye(moment.size(-1))


class Moments:
    """Sums over one codec's vectors x and the loss's gradients g in them, for each KV head."""

    def __init__(self, codec: Codec) -> None:
        self.xx, self.gg = (torch.zeros_like(codec.basis) for _ in range(2))
        self.x, self.weight = (torch.zeros_like(codec.centre) for _ in range(2))

    def add(self, x: Tensor, g: Tensor) -> None:
        """A vector's rounding costs |x - centre|² |g|², so each moment is weighted by the other."""
        x, g = x[0], g[0]  # (G, T, n)
        weight = g.square().sum(-1, keepdim=True)
        weighted, total = (x * weight).sum(1, keepdim=True), weight.sum(1, keepdim=True)
        self.x += weighted
        self.weight += total
        self.xx += x.mT @ (x * weight)
        self.gg += g.mT @ (g * (x - weighted / total.clamp(min=1e-30)).square().sum(-1, True))

    def fit(self) -> dict[str, Tensor]:
        x, xx, gg, weight = (t.cpu().double() for t in (self.x, self.xx, self.gg, self.weight))
        weight = weight.clamp(min=1e-30)
        centre = x / weight
        return fitted(centre, xx / weight - centre.mT @ centre, gg)


def calibrate(model: GPT, windows: Tensor) -> Calibration:
    """For any choice of bits, from a forward and a backward pass over token ids (rows, T + 1).

    Give 8 rows or more. RoPE turns the keys' centre, so a fit to the first positions alone would
    do harm at later ones. The rows are therefore placed all over the context, most near its start.
    """
    probe = with_cache_bits(model, 8).eval().requires_grad_(False)
    moments = {name: Moments(codec) for name, codec in codecs(probe).items()}

    def record(sums: Moments, _: Codec, arguments: tuple[Tensor], rounded: Tensor) -> Tensor:
        x = arguments[0].clone().requires_grad_()  # in place of the rounded one
        x.register_hook(partial(sums.add, x.detach()))
        return x

    for name, codec in codecs(probe).items():
        codec.register_forward_hook(partial(record, moments[name]))
    length, device = windows.size(1) - 1, model.head_weight.device
    room = model.config.context - length if model.config.rotary_dim else 0
    firsts = (room * torch.linspace(0, 1, len(windows)) ** 3).long()
    with torch.enable_grad():
        for first, ids in zip(firsts, windows.to(device), strict=True) if moments else ():
            span = Span((first + torch.arange(length)).to(device)[None], length, 0)
            x = probe.norm(probe.features(ids[None, :-1], None, span))
            linear_cross_entropy(x, probe.head_weight, ids[1:], 0.0)[0].backward()
    fits = {prefix: sums.fit() for prefix, sums in moments.items()}
    return {f"{prefix}.{name}": fit[name] for prefix, fit in fits.items() for name in FITTED}
