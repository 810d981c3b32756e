"""Whether this PyTorch can run on the card that it sees."""

import re

import torch

from headlab.wording import note


def starts() -> bool:
    """No kernel is tried, which would leave a context on the card."""
    try:
        torch.cuda.init()
        require_kernels(*torch.cuda.get_device_capability())
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        note(
            f"CUDA cannot start ({cause}), so the CPU is used. "
            "Install a PyTorch built for this card and driver."
        )
        return False
    return True


def require_kernels(major: int, minor: int) -> None:
    """Machine code (sm_) runs within its major version, and PTX (compute_) on any later card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if built and not any(
        (int(a), int(b)) <= (major, minor) and (form == "compute" or int(a) == major)
        for form, a, b in built
    ):
        raise RuntimeError(f"this PyTorch has no kernels for compute capability {major}.{minor}")
