"""The structs of structs.h as ctypes, read from that file so that the two cannot differ."""

import ctypes
import re
from pathlib import Path
from typing import Any

TYPES: dict[str, Any] = {"Size": ctypes.c_int64, "float": ctypes.c_float}
header = re.sub(r"//.*|const ", "", Path(__file__).with_suffix(".h").read_text("utf-8"))
for body, struct in re.findall(r"typedef struct \{([^}]*)\} (\w+);", header):
    fields = [
        (name.lstrip("*"), ctypes.c_void_p if "*" in name else TYPES[kind])
        for kind, names in re.findall(r"(\w+) (.+);", body)
        for name in names.split(", ")
    ]
    TYPES[struct] = type(struct, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})

Matrix, Norm, Linear, Part, Layer, Arguments = list(TYPES.values())[2:]
