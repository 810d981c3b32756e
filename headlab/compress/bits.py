"""Give a model a quantised cache, with or without calibration. model/quantise.py has the format."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headlab.model import GPT, skeleton
from headlab.model.config import Bits
from headlab.model.quantise import Codec, mixing

Calibration = Mapping[str, Tensor]  # each codec's centre, basis and inverse, by their saved names
FITTED = ("centre", "basis", "inverse")
DAMPING = 0.02  # of the mean eigenvalue, for directions that the calibration text did not use


def with_cache_bits(
    model: GPT, bits: Bits | list[Bits], calibration: Calibration | None = None
) -> GPT:
    """The model, on the same weights, with a cache of `bits`: a number, (K, V), or a list by layer.

    16 is no quantisation. Without `calibration`, the model keeps any that it has.
    """
    config = replace(model.config, cache_bits=tuple(bits) if isinstance(bits, list) else (bits,))
    made, given = skeleton(config), {**model.state_dict(), **(calibration or {})}
    weights = {name: given.get(name) for name in made.state_dict()}
    for prefix, codec in codecs(made).items():
        fresh = Codec(len(codec.basis), codec.features, codec.bits).state_dict()
        for name, default in fresh.items():
            value = given.get(f"{prefix}.{name}", default) if name in FITTED else default
            weights[f"{prefix}.{name}"] = value.to(model.head_weight.device)
    return GPT.from_weights(config, weights)


def codecs(model: GPT) -> dict[str, Codec]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Codec)}


class Moments:
    """Sums over one codec's vectors x and the loss's gradients g in them, for each KV head."""

    def __init__(self, codec: Codec) -> None:
        self.xx, self.gg = torch.zeros_like(codec.basis), torch.zeros_like(codec.basis)
        self.x, self.weight = torch.zeros_like(codec.centre), torch.zeros_like(codec.centre)

    def add(self, x: Tensor, g: Tensor) -> None:
        """A vector counts by its squared gradient, since some, such as the first, are read by all."""
        x, g = (t.transpose(0, 1).flatten(1, 2) for t in (x, g))  # (G, B × T, n)
        weight = g.square().sum(-1, keepdim=True)
        self.xx += x.mT @ (x * weight)
        self.gg += g.mT @ g
        self.x += (x * weight).sum(1, keepdim=True)
        self.weight += weight.sum(1, keepdim=True)

    def fit(self) -> tuple[Tensor, Tensor, Tensor]:
        total = self.weight.cpu().double().clamp(min=1e-30)
        centre = self.x.cpu().double() / total
        spread = damped(self.xx.cpu().double() / total - centre.mT @ centre)
        root = torch.linalg.cholesky(damped(self.gg.cpu().double()))
        values, vectors = torch.linalg.eigh(root.mT @ spread @ root)
        basis = root @ (vectors * values[:, None] ** -0.25) @ mixing(root.size(-1)).double()
        return centre.float(), basis.float(), torch.linalg.inv(basis).float()


def damped(moment: Tensor) -> Tensor:
    """Scaled to a mean eigenvalue of 1, and kept away from singular."""
    size = moment.diagonal(dim1=1, dim2=2).mean(-1).clamp(min=1e-30)[:, None, None]
    return moment / size + DAMPING * torch.eye(moment.size(-1))


def calibrate(model: GPT, windows: Tensor) -> Calibration:
    """For any choice of bits, from one forward and backward pass over token ids (rows, T + 1)."""
    probe = with_cache_bits(model, 8).requires_grad_(False)
    moments = {name: Moments(codec) for name, codec in codecs(probe).items()}

    def record(sums: Moments, _: Codec, arguments: tuple[Tensor], rounded: Tensor) -> Tensor:
        x = arguments[0].clone().requires_grad_()
        x.register_hook(partial(sums.add, x.detach()))
        return x

    for name, codec in codecs(probe).items():
        codec.register_forward_hook(partial(record, moments[name]))
    with torch.enable_grad():
        for ids in windows.to(model.head_weight.device).split(1) if moments else ():
            probe(ids[:, :-1], targets=ids[:, 1:])[0].backward()
    return {
        f"{prefix}.{name}": value
        for prefix, sums in moments.items()
        for name, value in zip(FITTED, sums.fit(), strict=True)
    }
