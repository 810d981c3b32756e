"""A few rows times a large matrix on a CPU, as when a large model decodes.

The time goes into reading the weights. MKL leaves that to one thread, or first repacks them
through memory. As a batch of slabs they are shared out, and stay in the cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    rows = x.numel() // inputs
    slab = 16 if 4 <= rows <= 16 else 32
    count, rest = divmod(outputs, slab)
    slabs = weight.as_strided((count, inputs, slab), (slab * inputs, 1, inputs))
    y = torch.bmm(x.reshape(rows, inputs).expand(count, -1, -1), slabs)  # (count, rows, slab)
    y = (y.transpose(0, 1) if rows > 1 else y).reshape(*x.shape[:-1], count * slab)
    if rest:
        y = torch.cat([y, F.linear(x, weight[-rest:])], -1)
    return y if bias is None else y.add_(bias)
