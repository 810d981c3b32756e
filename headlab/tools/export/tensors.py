"""A model's weights under transformers' names, in the precision of an export."""

from torch import Tensor

from headlab.devices import DTYPES
from headlab.errors import UserError
from headlab.model import GPT
from headlab.pretrained.weights import links


def their_tensors(model: GPT, model_type: str, interleaved: bool) -> dict[str, Tensor]:
    table, ours = links(model, model_type, interleaved), model.state_dict()
    taken = {name for link in table.values() for name in (link.ours, link.gate)}
    # An edit to model/ can add weights without adding an option.
    if left := [name for name, _ in model.named_parameters() if name not in taken]:
        raise UserError(f"{left[0]} cannot be exported: other tools have no such weight")
    return {name: link.read(ours) for name, link in table.items()}


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    precision = DTYPES[dtype] if tensor.is_floating_point() else tensor.dtype
    stored = tensor.to("cpu", precision, copy=True).contiguous()  # tied weights part here
    if not stored.isfinite().all():
        raise UserError(
            f"{name} reaches {tensor.abs().max():.4g}, which overflows {dtype}. "
            "Use --dtype bf16 or fp32"
        )
    return stored
