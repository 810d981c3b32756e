"""Which parts of a layer's keys keep RoPE, after TransMLA (Meng et al., 2025).

RoPE multiplies each pair of features by a complex number, the same one in every KV head. So the
G heads can be mixed within a frequency, into G components that still turn. The components whose
turning the loss feels most keep it. The others lose it, and can then share a latent with the values.

Further shapes: F frequencies, and C = F·G components.
"""

import torch
from torch import Tensor

from .regroup.merge import damped_root

SAFETY = 1.0


class RotaryKeys:
    def __init__(self, rotary_dim: int, keys: Tensor, root: Tensor, gradients: Tensor) -> None:
        """`keys` (N, T, G·d) have the second moment root·rootᵀ. `gradients` are a `Sample`'s."""
        G, d = gradients.shape[-2:]

        def pairs(x: Tensor) -> Tensor:
            """(…, G·d) to (F, G, …), as complex numbers, with the leading dimensions flat."""
            halves = x.reshape(-1, G, d)[..., :rotary_dim].float().permute(2, 1, 0).chunk(2)
            return torch.complex(*halves)

        k, turned, plain = pairs(keys), pairs(gradients[:, :, 0]), pairs(gradients[:, :, 1])
        tokens, later = k.size(2), pairs(gradients[:, 1:, 0])
        root = pairs(root.T)
        root = torch.linalg.cholesky(root @ root.mH + 1e-12 * torch.eye(G))
        metric = later @ later.mH / tokens
        values, vectors = torch.linalg.eigh(root.mH @ metric @ root)
        up = root @ vectors  # (F, G, G): from components of unit power to keys
        down = torch.linalg.inv(up)

        # In place of its turn, a key takes the one factor that best stands in for it.
        power = k.abs().square()
        factor = (power * turned * plain.conj()).sum(2) / (power * plain.abs().square()).sum(2).clamp(min=1e-30)
        missed = up.mH @ (turned - factor[..., None] * plain)
        prices = SAFETY * (missed * (down @ k)).abs().square().mean(2).flatten() / 4
        self.prices, order = prices.sort(descending=True)
        self.worth = values.flatten()[order].clamp(min=0) / 8
        self.frequencies = order // G

        select = pairs(torch.eye(G * d))  # (F, G, G·d)
        self.down = (down @ select).flatten(0, 1)[order]  # (C, G·d)
        self.up = (up.mH @ select).flatten(0, 1)[order].mH
        self.up_unturned = (up.mH @ (factor[..., None] * select)).flatten(0, 1)[order].mH
        self.never_turned = torch.diag((torch.arange(G * d) % d >= rotary_dim).float())

    def turned(self, rotary: int) -> tuple[Tensor, Tensor, Tensor]:
        """The maps from keys to `rotary` features of unit power and back, and their frequencies."""
        down, up = self.down[: rotary // 2], self.up[:, : rotary // 2]
        to_pairs, to_keys = torch.cat([down.real, down.imag]), torch.cat([up.real, -up.imag], 1)
        return to_pairs * 2**0.5, to_keys / 2**0.5, self.frequencies[: rotary // 2]

    def unturned(self, rotary: int) -> Tensor:
        """The map (G·d, G·d) from keys to what stands in for their other components."""
        rest = self.up_unturned[:, rotary // 2 :] @ self.down[rotary // 2 :]
        return rest.real + self.never_turned
