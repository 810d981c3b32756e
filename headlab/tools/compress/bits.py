"""Give a model a quantised cache, with or without calibration. model/quantise.py has the format."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from headlab.heads.gradients import loss_at
from headlab.heads.probes import hooks
from headlab.model import GPT, Bits, ModelConfig, ModelError, Span, skeleton
from headlab.model.quantise import Codec, mixing

Fit = dict[str, Tensor]  # a codec's centre, basis and inverse; for a model, by their saved names
DAMPING = 0.3  # of the mean eigenvalue, since other texts use other directions
OUTLIER = 4  # times the size of a head's median channel
MOST_EXCESS = 3  # how many times outliers may enlarge the error of rounding to 4 bits or fewer
NOISE_TOKENS = 256
REPEAT, EMPHASIS = 4, 3  # a token that repeats a run this long counts this many times
TINY = 1e-30


class Calibration(NamedTuple):
    fit: Fit
    prices: list[list[float]]  # for each layer's codecs: the KL that a `noise` of 1 would add


def with_cache_bits(
    model: GPT, bits: Bits | list[Bits], calibration: Fit | None = None, recent: int | None = None
) -> GPT:
    """The model, on the same weights, with a cache of `bits`: a number, (K, V), or a list by layer.

    16 is no quantisation. A layer's fit comes from `calibration`, or else from the model, or else
    from noise. With no `calibration` at all nobody measures the loss, so too few bits are refused.
    """
    by_layer = tuple(bits) if isinstance(bits, list) else (bits,)
    recent = model.config.cache_recent if recent is None else recent
    config = replace(model.config, cache_bits=by_layer, cache_recent=recent)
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
def trace(module: nn.Module, loss: Callable[[], Tensor]) -> dict[Codec, Tensor]:
    """Compute `loss` with no rounding. Each codec's vectors and gradients, (2, G, tokens, n)."""
    seen: dict[Codec, Tensor] = {}

    def keep(codec: Codec, arguments: tuple[Tensor], _rounded: Tensor) -> Tensor:
        seen[codec] = arguments[0].clone().requires_grad_()
        return seen[codec]

    with hooks(codec.register_forward_hook(keep) for codec in codecs(module).values()):
        total = loss()
    if seen:
        total.backward(inputs=list(seen.values()))
    return {
        codec: torch.stack([x.detach(), x.grad]).transpose(1, 2).flatten(2, 3).cpu()
        for codec, x in seen.items()
        if x.grad is not None
    }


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
        x, g = pair.double()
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


def fit_codec(x: Tensor, g: Tensor) -> Fit:
    """For cached vectors (G, tokens, n), and the loss's gradients in them."""
    # A vector's rounding costs |x - centre|² |g|², so each moment is weighted by the other.
    weight = F.normalize(g.square().sum(-1, keepdim=True), p=1, eps=TINY)
    centre = weight.mT @ x
    x = x - centre
    spread, felt = x.mT @ (x * weight), g.mT @ (g * x.square().sum(-1, keepdim=True))
    return {k: halved(v) for k, v in fitted(centre, spread.double(), felt.double()).items()}


def halved(matrix: Tensor) -> Tensor:
    """The C step reads half the bytes of a matrix that fp16 holds exactly."""
    return matrix.half().float().where(matrix.half().isfinite(), matrix)


def placed(config: ModelConfig, rows: int, length: int) -> Tensor:
    """Positions (rows, length) for windows, all over the context and most near its start.

    RoPE turns the keys' centre, so a fit to the first positions alone would do harm at later ones.
    """
    room = config.context - length if config.rotary_dim else 0
    return (room * torch.linspace(0, 1, rows) ** 3).long()[:, None] + torch.arange(length)


def price(codec: Codec, x: Tensor, g: Tensor) -> float:
    """Half the loss's squared change for each token, if rounding's errors were as large as y."""
    power = ((x - codec.centre) @ codec.basis).square().mean(-1)
    return float((power * (g @ codec.inverse.mT).square().sum(-1)).mean(1).sum()) / 2


def emphasis(window: Tensor) -> Tensor:
    """Weights (T,) for the targets. What is copied from earlier on is rare, and is lost first."""
    runs = F.pad(window, (REPEAT - 2, 0)).unfold(0, REPEAT, 1)
    repeats = (runs[:, None] == runs).all(2).tril(-1).any(1)
    return torch.where(repeats, EMPHASIS, 1)


def calibrate(model: GPT, windows: Tensor, recent: int = 0) -> Calibration:
    """For any choice of bits, from a forward and a backward pass over ids (N, T + 1)."""
    probe = with_cache_bits(model, 8, {}, recent).eval().requires_grad_(False)
    seen, prices = defaultdict(list), {}
    positions = placed(model.config, len(windows), windows.size(1) - 1)
    for row in tqdm(range(len(windows)), "pricing bits", leave=False, disable=None):
        loss = partial(loss_at, probe, windows[row], positions[row], emphasis(windows[row]))
        for codec, pair in trace(probe, loss).items():
            seen[codec].append(pair.bfloat16())  # to save memory
    for codec, pairs in seen.items():
        x, g = torch.cat(pairs, 2).float()
        codec.load_state_dict(fit_codec(x, g), strict=False, assign=True)  # not into `model`'s
        prices[codec] = price(codec, x, g)
    fit = {name: value for name, value in probe.state_dict().items() if ".quantiser." in name}
    return Calibration(fit, [[prices[c] for c in codecs(a).values()] for a in probe.attentions])
