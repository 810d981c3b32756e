"""The structs of formats.h, store.h and layers.h."""

import ctypes
from typing import Any

import torch

Pointer, Size, Float = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float

FORMATS = torch.float32, torch.bfloat16, torch.float16, torch.uint8  # in the order of their enum
KINDS = "grouped", "latent", "lowrank"
# A Layer's fields are named after the modules of a block.
NORMS = "attn_norm", "attn.q_norm", "attn.k_norm", "attn.latent_norm", "mlp_norm"
LINEARS = "attn.qkv", "attn.expand", "attn.gate", "attn.out", "mlp.up", "mlp.down"


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name.rpartition(".")[2], kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = ("start", Pointer), *fields(Size, "stride format bits scales"), ("levels", Pointer)


class Part(ctypes.Structure):
    _fields_ = (
        ("rows", Matrix),
        *fields(Pointer, "centre basis inverse nearest tries"),
        ("try_count", Size),
    )


class Norm(ctypes.Structure):
    _fields_ = fields(Pointer, "weight bias")


class Linear(ctypes.Structure):
    _fields_ = ("weight", Matrix), ("bias", Pointer), *fields(Size, "outputs inputs")


class Layer(ctypes.Structure):
    _fields_ = (
        *fields(Norm, " ".join(NORMS)),
        *fields(Linear, " ".join(LINEARS)),
        *fields(Part, "keys values"),
        *fields(ctypes.POINTER(Size), "first_head frequencies"),
        ("key_mean", Pointer),
        *fields(Size, "kind kv_heads slots key_dim value_dim rope_dim group borrows"),
    )


class Model(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(Layer)),
        ("norm", Norm),
        ("head", Linear),
        ("turns", Pointer),
        *fields(Size, "layer_count width head_dim rotary_dim gpt2 frozen"),
        *fields(Float, "norm_eps latent_eps scale"),
    )


class Inputs(ctypes.Structure):
    _fields_ = *fields(Pointer, "x logits positions cos sin"), *fields(Size, "rows tokens first")
