"""The short convolution: each channel mixes its last few tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .fast import kernels


class ShortConv(nn.Conv1d):
    """Causal and depthwise. With `residual`, it adds its result to the input."""

    def __init__(self, channels: int, taps: int, residual: bool = False) -> None:
        super().__init__(channels, channels, taps, groups=channels, bias=False)
        self.residual = residual
        self.tail_shape = taps - 1, channels  # what a cache keeps: the inputs before the newest

    @kernels.replaceable
    def forward(self, x: Tensor, tail: Tensor | None = None) -> Tensor:
        """For x (B, T, channels). It updates `tail` (B, taps - 1, channels), if given one."""
        past, channels = self.tail_shape
        if tail is None:
            seen = F.pad(x, (0, 0, past, 0))
        else:
            seen = torch.cat([tail.type_as(x), x], 1)
            tail.copy_(seen[:, x.size(1) :])
        if x.size(1) == 1:
            y = (seen * self.weight[:, 0].T).sum(1, keepdim=True).type_as(x)
        else:  # as an image with its channels last, x needs no transposed copy
            y = F.conv2d(seen[:, None].permute(0, 3, 1, 2), self.weight[:, None], groups=channels)
            y = y.permute(0, 2, 3, 1).squeeze(1)
        return x + y if self.residual else y
