"""What this machine's devices can do."""

import torch


def has_bf16(device: torch.device | str) -> bool:
    """In hardware, as CUDA has from Ampere on. Emulated, bf16 is far slower than fp32."""
    device = torch.device(device)
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def measuring_device() -> torch.device:
    """Where losses and speeds are measured: in fp32, so that they compare across machines."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
