"""A model's weights under transformers' names, in the precision of an export."""

from torch import Tensor

from headlab.devices import DTYPES
from headlab.errors import UserError
from headlab.model import GPT
from headlab.pretrained.weights import links


def their_tensors(model: GPT, interleaved: bool, gain_offset: float = 0.0) -> dict[str, Tensor]:
    table, ours = links(model, interleaved, gain_offset), model.state_dict()
    taken = {name for link in table.values() for name in (link.ours, link.gate)}
    # An edit to model/ can add weights without adding an option.
    if left := [name for name, _ in model.named_parameters() if name not in taken]:
        raise UserError(f"{left[0]} cannot be exported: other tools have no such weight")
    return {name: link.read(ours) for name, link in table.items()}


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    stored = tensor.to("cpu", DTYPES[dtype]).contiguous()
    if not stored.isfinite().all():
        raise UserError(
            f"{name} reaches {tensor.abs().max():.4g}, which overflows {dtype}. "
            "Use --dtype bf16 or fp32"
        )
    return stored
