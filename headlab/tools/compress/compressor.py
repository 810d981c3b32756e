"""Each method's best model for a given size of cache. All sizes share the passes over the text."""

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
    LayerSpec,
    ModelConfig,
    cache_bytes_per_token,
    divisors,
    layer_costs,
)

from . import bits, formats, rounding
from .formats import Format
from .latent import Factors

METHODS = ("bits", "latent+bits", "latent", "heads")
REFIT_STRIDE = 4
LONG_WINDOW = 512  # tokens; in a shorter one, exact tokens would take too much of the cache
RECENT = 16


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


class Compressor:
    def __init__(self, model: GPT, windows: Tensor, thorough: bool = True) -> None:
        """`model` is not quantised. Unless `thorough`, merged heads are refitted on less text."""
        self.model, self.config, self.windows = model, model.config, windows
        self.refit_windows = windows if thorough else windows[::REFIT_STRIDE]
        self.context = windows.size(1) - 1
        self.recent = RECENT if self.context >= LONG_WINDOW else 0
        self.costs = layer_costs(replace(self.config, cache_bits=(8,), cache_recent=self.recent))

    def smallest(self) -> dict[str, int]:
        """The methods that apply, with the fewest bytes per token that each can reach."""
        costs = self.costs
        sizes = {"bits": sum(formats.token_bytes(cost, 1, self.context) for cost in costs)}
        if fewer_heads(self.config):
            sizes["heads"] = cache_bytes_per_token(replace(self.config, kv_heads=1))
        if is_plain(self.config):
            for name, each in ("latent", UNQUANTISED), ("latent+bits", CACHE_BITS[0]):
                sizes[name] = sum(formats.latent_bytes(formats.rank_step(c), each) for c in costs)
        return sizes

    @torch.no_grad()
    def make(self, method: str, budget: int) -> GPT:
        """A model with at most `budget` bytes per token, which is no less than `smallest` gives."""
        if method == "heads":
            return self.with_fewer_heads(budget)
        menus = [self.menu(layer, method) for layer in range(self.config.layers)]
        return self.build(self.allot(menus, budget))

    @cached_property
    def samples(self) -> list[Sample]:
        return observe(self.model, self.windows)

    @cached_property
    def calibration(self) -> bits.Calibration:
        return bits.calibrate(self.model, self.windows, self.recent)

    @cached_property
    def factors(self) -> list[Factors]:
        layers = list(zip(self.model.attentions, self.samples, strict=True))
        progress = tqdm(layers, "pricing ranks", leave=False, disable=None)
        return [Factors(*layer, self.config.rotary_dim) for layer in progress]

    def menu(self, layer: int, method: str) -> list[Format]:
        cost, choices = self.costs[layer], [UNQUANTISED]
        prices = []
        if "bits" in method:
            prices = self.calibration.prices[layer]
            choices += CACHE_BITS
        menu = list(formats.quantised(cost, prices, self.context))
        for spectrum in self.factors[layer].spectra.values() if "latent" in method else ():
            menu += formats.latents(spectrum, formats.rank_step(cost), choices)
        return menu

    def build(self, chosen: list[Format]) -> GPT:
        weights = {name: weight.cpu() for name, weight in self.model.state_dict().items()}
        pattern = list(map(self.config.spec, range(len(chosen))))
        for layer, each in enumerate(chosen):
            if each.rank:
                rotary = {"rotary": each.rotary, "centred": True} if each.rotary else {}
                pattern[layer] = LayerSpec("lowrank", {"rank": each.rank, **rotary})
                made = self.factors[layer].weights(each.rank, each.rotary)
                weights |= {f"blocks.{layer}.attn.{name}": made[name] for name in made}
        has_latent = any(each.rank for each in chosen)
        config = replace(self.config, pattern=tuple(pattern)) if has_latent else self.config
        model, fit, latents = GPT.from_weights(config, weights), bits.Fit(), []
        if any(each.bits != UNQUANTISED for each in chosen):
            fit |= self.calibration.fit
        for layer, each in enumerate(chosen):
            if each.rank and each.bits != UNQUANTISED:
                made = rounding.fit_latent(config, model.attentions[layer], self.samples[layer])
                fit |= {f"blocks.{layer}.attn.quantiser.0.{name}": made[name] for name in made}
                latents.append(layer)
        model = bits.with_cache_bits(model, [each.bits for each in chosen], fit, self.recent)
        for layer in latents:
            rounding.streamline(model.attentions[layer])
        return model.to(self.model.head_weight.device)

    def with_fewer_heads(self, budget: int) -> GPT:
        """The same count in every layer, so that any program can run it."""
        most = budget * (self.config.kv_heads or 1) // cache_bytes_per_token(self.config)
        count = next(count for count in fewer_heads(self.config) if count <= most)
        merged = regroup.convert(self.model, count, "mean")
        calibrate(self.model, merged, self.refit_windows, self.samples)
        return merged

    def allot(self, menus: list[list[Format]], budget: int) -> list[Format]:
        """A ring stops growing, so each window has its own share: the ratio holds as text grows."""
        least = [min(menu).nbytes for menu in menus]
        room = [menu[0].nbytes - min(menu).nbytes for menu in menus]
        spare, chosen = budget - sum(least), dict[int, Format]()
        for window in {cost.window for cost in self.costs}:
            own = [n for n, cost in enumerate(self.costs) if cost.window == window]
            share = spare * sum(room[n] for n in own) // max(1, sum(room))
            share += sum(least[n] for n in own)
            chosen |= zip(own, formats.allocate([menus[n] for n in own], share), strict=True)
        return [chosen[n] for n in sorted(chosen)]
