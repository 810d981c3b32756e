"""Each method's best model for a given size of cache. All share one pass over the text."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from tqdm import tqdm

from headlab.heads import regroup
from headlab.heads.gradients import Sample, observe
from headlab.heads.known import unknown
from headlab.heads.regroup.calibrated import calibrate
from headlab.model import (
    CACHE_BITS,
    GPT,
    UNQUANTISED,
    Attention,
    LayerSpec,
    ModelConfig,
    cache_bytes_per_token,
    divisors,
    layer_costs,
)

from . import bits, formats, rounding
from .formats import Format
from .latent import Factors

METHODS = ("heads", "heads+bits", "latent", "bits", "latent+bits")
SAFE_BITS = 4  # with fewer KV heads, the cut is the mildest that needs no fewer bits than this
REFIT_STRIDE = 4


def is_plain(config: ModelConfig) -> bool:
    """Whether each layer is MHA or GQA with no option, and has groups of one size."""
    return all(
        config.spec(layer) == LayerSpec("grouped") and len(set(config.group_sizes(layer))) == 1
        for layer in range(config.layers)
    )


def fewer_heads(config: ModelConfig) -> list[int]:
    """The counts of KV heads that it can be cut to, the largest first."""
    if config.groups or unknown(config, "convert --kv-heads") or not is_plain(config):
        return []
    return divisors(config.kv_heads or 1)[-2::-1]


def smallest(config: ModelConfig) -> dict[str, int]:
    """The methods that apply, with the fewest bytes per token that each can reach."""
    layers, least = layer_costs(config), min(CACHE_BITS)
    sizes = {"bits": sum(formats.token_bytes(cost, least) for cost in layers)}
    if fewer_heads(config):
        sizes["heads"] = cache_bytes_per_token(replace(config, kv_heads=1))
        sizes["heads+bits"] = cache_bytes_per_token(
            replace(config, kv_heads=1, cache_bits=(least,))
        )
    if is_plain(config):
        for name, each in ("latent", UNQUANTISED), ("latent+bits", least):
            sizes[name] = sum(formats.latent_bytes(formats.rank_step(c), each) for c in layers)
    return sizes


class Compressor:
    def __init__(self, model: GPT, windows: Tensor, thorough: bool = True) -> None:
        """`model` is not quantised. Unless `thorough`, merged heads are refitted on less text."""
        self.model, self.config, self.windows = model, model.config, windows
        self.refit_windows = windows if thorough else windows[::REFIT_STRIDE]
        self.costs = layer_costs(model.config)

    @torch.no_grad()
    def make(self, method: str, budget: int) -> GPT:
        """A model with at most `budget` bytes per token, which is no less than `smallest` gives."""
        if method.startswith("heads"):
            return self.with_fewer_heads(budget, quantised=method != "heads")
        if not is_plain(self.config):
            return spread_bits(self.model, budget, self.calibration)
        menus = [self.menu(layer, method) for layer in range(self.config.layers)]
        return self.build(formats.allocate(menus, budget))

    @cached_property
    def samples(self) -> list[Sample]:
        return observe(self.model, self.windows)

    @cached_property
    def calibration(self) -> bits.Fit:
        return bits.calibrate(self.model, self.windows)

    @cached_property
    def factors(self) -> list[Factors]:
        layers = list(zip(self.model.attentions, self.samples, strict=True))
        progress = tqdm(layers, "pricing ranks", leave=False, disable=None)
        return [Factors(*layer, self.config.rotary_dim) for layer in progress]

    @cached_property
    def plain_fits(self) -> list[list[tuple[bits.Fit, float]]]:
        layers = zip(self.model.attentions, self.samples, strict=True)
        return [rounding.fit_plain(self.config, *layer) for layer in layers]

    def menu(self, layer: int, method: str) -> list[Format]:
        cost, choices = self.costs[layer], [UNQUANTISED]
        prices = []
        if "bits" in method:
            prices = [price for _, price in self.plain_fits[layer]]
            choices += CACHE_BITS
        menu = list(formats.quantised(cost, prices))
        for spectrum in self.factors[layer].spectra.values() if "latent" in method else ():
            menu += formats.latents(spectrum, formats.rank_step(cost), choices)
        return menu

    def build(self, chosen: list[Format]) -> GPT:
        weights = {name: weight.cpu() for name, weight in self.model.state_dict().items()}
        pattern = [LayerSpec("grouped")] * len(chosen)
        for layer, each in enumerate(chosen):
            if each.rank:
                rotary = {"rotary": each.rotary, "centred": True} if each.rotary else {}
                pattern[layer] = LayerSpec("lowrank", {"rank": each.rank, **rotary})
                made = self.factors[layer].weights(each.rank, each.rotary)
                weights |= {f"blocks.{layer}.attn.{name}": made[name] for name in made}
        config = replace(self.config, pattern=tuple(pattern))
        model = GPT.from_weights(config, weights)
        calibration = {
            f"blocks.{layer}.attn.quantiser.{part}.{name}": fit[name]
            for layer, each in enumerate(chosen)
            if each.bits != UNQUANTISED
            for part, fit in enumerate(self.fits(layer, model.attentions[layer]))
            for name in fit
        }
        model = bits.with_cache_bits(model, [each.bits for each in chosen], calibration)
        for attention in model.attentions:
            if attention.kind == "lowrank" and attention.quantiser:
                rounding.streamline(attention)
        return model.to(self.model.head_weight.device)

    def fits(self, layer: int, attention: Attention) -> list[bits.Fit]:
        if attention.kind == "lowrank":
            return [rounding.fit_latent(self.config, attention, self.samples[layer])]
        return [fit for fit, _ in self.plain_fits[layer]]

    def with_fewer_heads(self, budget: int, quantised: bool) -> GPT:
        """The same count in every layer, since the merit of this method is that it exports."""
        config = replace(self.config, cache_bits=(SAFE_BITS,) if quantised else ())
        counts = fewer_heads(self.config)
        count = next(
            (n for n in counts if cache_bytes_per_token(replace(config, kv_heads=n)) <= budget), 1
        )
        merged = regroup.convert(self.model, count, "mean")
        calibrate(self.model, merged, self.refit_windows, self.samples)
        return spread_bits(merged, budget, {}) if quantised else merged


def spread_bits(model: GPT, budget: int, calibration: bits.Fit) -> GPT:
    """With no prices to go by, each cached element counts the same."""
    layers = layer_costs(model.config)
    menus = [formats.worthwhile(formats.quantised(cost, [cost.per_token])) for cost in layers]
    least = [menu[0].nbytes for menu in menus]
    room = [menu[-1].nbytes - menu[0].nbytes for menu in menus]
    spare, chosen = budget - sum(least), dict[int, Format]()
    # A ring stops growing, so each window gets its own share: the ratio then holds at any context.
    for window in {cost.window for cost in layers}:
        own = [n for n, cost in enumerate(layers) if cost.window == window]
        share = sum(least[n] for n in own) + spare * sum(room[n] for n in own) // max(1, sum(room))
        chosen |= zip(own, formats.allocate([menus[n] for n in own], share), strict=True)
    return bits.with_cache_bits(model, [chosen[n].bits for n in sorted(chosen)], calibration)
