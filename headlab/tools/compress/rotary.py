"""Which parts of a layer's keys keep RoPE, in the way of TransMLA.

RoPE multiplies each pair of features by a complex number, the same one in every KV head. So the
G heads can be mixed within a frequency, into G components that still turn. Those whose turning the
loss feels most keep it. The others lose it, and can then share a latent with the values.

Further shapes: F frequencies, and C = F·G components.
"""

import torch
from torch import Tensor

TINY = 1e-30


class RotaryKeys:
    """The components, ordered by `prices`: what each costs to lose RoPE, in nats per token."""

    def __init__(self, rotary_dim: int, keys: Tensor, root: Tensor, gradients: Tensor) -> None:
        """`keys` (N, T, G·d) have the second moment root·rootᵀ. `gradients` are a `Sample`'s."""
        G, d = gradients.shape[-2:]

        def pairs(x: Tensor) -> Tensor:
            """(…, G·d) as complex numbers (F, G, all the leading dimensions)."""
            halves = x.reshape(-1, G, d)[..., :rotary_dim].float().permute(2, 1, 0).chunk(2)
            return torch.complex(*halves).contiguous()

        root, later = pairs(root.T), pairs(gradients[:, 1:, 0])
        moment = root @ root.mH
        root = torch.linalg.cholesky(moment + (1e-5 * moment.abs().max() + TINY) * torch.eye(G))
        values, vectors = torch.linalg.eigh(root.mH @ later @ later.mH @ root / later.size(2))
        up = root @ vectors  # (F, G, G), from components of unit power to keys
        down = torch.linalg.inv(up)

        # In place of its turn, a key takes the constant factor that serves its readers best.
        k, turned, plain = pairs(keys), pairs(gradients[:, :, 0]), pairs(gradients[:, :, 1])
        weighted = (k * k.conj() * plain).conj()
        factor = (weighted * turned).sum(2, True) / ((weighted * plain).sum(2, True).real + TINY)
        missed = (up.mH @ (turned - factor * plain)) * (down @ k)
        self.prices, order = (missed.abs().square().mean(2) / 4).flatten().sort(descending=True)
        self.worth = values.flatten()[order].clamp(min=0) / 8  # of each of its two features
        self.frequencies = order // G

        select = pairs(torch.eye(G * d))  # (F, G, G·d)
        self.down = (down @ select).flatten(0, 1)[order]  # (C, G·d)
        self.up = (up.mH @ select).flatten(0, 1)[order].mH  # the keys are the real part
        self.up_unturned = (up.mH @ (factor * select)).flatten(0, 1)[order].mH
        self.outside_rope = torch.diag((torch.arange(G * d) % d >= rotary_dim).float())

    def turned(self, rotary: int) -> tuple[Tensor, Tensor]:
        """The maps from the keys to `rotary` features of unit power that keep RoPE, and back."""
        down, up = self.down[: rotary // 2] * 2**0.5, self.up[:, : rotary // 2] / 2**0.5
        return torch.cat([down.real, down.imag]), torch.cat([up.real, -up.imag], 1)

    def unturned(self, rotary: int) -> Tensor:
        """The map (G·d, G·d) from the keys to what stands in for the rest of them."""
        rest: Tensor = self.up_unturned[:, rotary // 2 :] @ self.down[rotary // 2 :]
        return rest.real + self.outside_rope
