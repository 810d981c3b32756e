"""The one place that chooses a device, and what is known of each."""

import os
import re
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from headlab.errors import UserError
from headlab.model import ModelConfig
from headlab.wording import note, size

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# MPS has fast attention for these head sizes alone, and below this width its launches dominate.
MPS_HEAD_DIMS, MPS_WIDTH = (64, 96, 128, 256), 512
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), "/sys/fs/cgroup"


def choose_device(
    name: str = "auto", config: ModelConfig | None = None, setting: str = "--device "
) -> torch.device:
    """`auto` is CUDA if it starts; MPS if it suits `config`; else the CPU."""
    if name == "cpu":  # without starting CUDA
        return torch.device("cpu")
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        suits_mps = config and config.head_dim in MPS_HEAD_DIMS and config.width >= MPS_WIDTH
        return torch.device("cuda" if cuda_cards() else "mps" if has_mps and suits_mps else "cpu")
    cards = [f"cuda:{index}" for index in range(cuda_cards())]
    present = [kind for kind, found in [("cuda", cards), ("mps", has_mps), ("cpu", True)] if found]
    if name not in present + cards:
        raise UserError(
            f"{setting}{name} is not here: PyTorch {torch.__version__} can use no such device. "
            f"Use {setting}{' or '.join(present)}"
        )
    return torch.device(name)


@cache
def cuda_cards() -> int:
    """How many there are, if they work: torch also counts cards that it cannot run a kernel on.

    No kernel is tried, which would leave a context on the card.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own run to a screenful
            if count := torch.cuda.device_count():
                torch.cuda.init()
                require_kernels(*torch.cuda.get_device_capability())
        return count
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        note(
            f"CUDA cannot start ({cause}), so the CPU is used. "
            "Install a PyTorch built for this card and driver."
        )
        return 0


def require_kernels(major: int, minor: int) -> None:
    """Machine code (sm_) runs within its major version, and PTX (compute_) on any later card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if built and not any(
        (int(a), int(b)) <= (major, minor) and (form == "compute" or int(a) == major)
        for form, a, b in built
    ):
        raise RuntimeError(f"this PyTorch has no kernels for compute capability {major}.{minor}")


def has_bf16(device: torch.device | str) -> bool:
    """In hardware, as CUDA has from Ampere on. Emulated, bf16 is far slower than fp32."""
    device = torch.device(device)
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def require_causal(device: torch.device, half: bool, cure: str) -> None:
    """Before 2.13, causal attention in 16 bits on MPS can see the future (pytorch#195910)."""
    if half and device.type == "mps" and torch.__version__ < "2.13":
        raise UserError(f"16-bit attention on MPS is wrong before PyTorch 2.13. Upgrade, or {cure}")


def memory_bytes(device: torch.device) -> int | None:
    """All that this process may use, where the system tells."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if sys.platform == "win32":
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    # A container or a cluster's job may be given less, by its cgroup or by any above it.
    own = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for group in map(Path, re.findall(r"(?m)^\d+:(?:memory)?:(.*)", own)):
        for level in (group, *group.parents):
            for file in (f"{level}/memory.max", f"/memory{level}/memory.limit_in_bytes"):  # v2, v1
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int(Path(CGROUP_ROOT + file).read_text()))
    return min(limits)


def require_memory(needed: int, device: torch.device, what: str, cure: str) -> None:
    total = memory_bytes(device)
    if total and needed > total:
        owner = "the card" if device.type == "cuda" else "this machine"
        raise UserError(f"{what} would take {size(needed)}, and {owner} has {size(total)}. {cure}")
