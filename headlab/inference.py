"""A loaded model on its device and in its precision, as `--device` and `--dtype` say."""

from headlab import devices
from headlab.errors import UserError
from headlab.model import GPT, keep_freed_memory


def to_device(model: GPT, device: str = "auto", dtype: str = "auto") -> GPT:
    chosen = devices.choose_device(device, model.config)
    if dtype == "auto":
        dtype = "bf16" if devices.has_bf16(chosen) else "fp32"
    elif dtype == "bf16" and chosen.type == "cuda" and not devices.has_bf16(chosen):
        raise UserError("this card has no bf16. Use --dtype fp16 or fp32")
    devices.require_causal(chosen, dtype != "fp32", "use --dtype fp32")
    weights = sum(p.numel() for p in model.parameters()) * devices.DTYPES[dtype].itemsize
    devices.require_memory(weights, chosen, f"this model's weights in {dtype}", "Use --device cpu")
    keep_freed_memory()
    return model.to(chosen, devices.DTYPES[dtype])
