"""C checks no bounds, so what it takes a model to be is spelled out here, from the config alone."""

from dataclasses import dataclass, field, replace

from headlab.model import GPT, ModelConfig
from headlab.model.softmax import SoftmaxOptions, find_owner
from headlab.model.kinds.lowrank import LowRankAttention
from headlab.model.quantise import TRIES

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class LayerShape:
    kind: str
    groups: tuple[int, ...]  # query heads for each KV head in the cache
    owner: int  # the layer whose cache it reads
    parts: int  # K and V, or one latent
    features: int  # of a cached vector
    bits: tuple[int, ...] = ()  # for each part, if packed
    layout: SoftmaxOptions = field(default_factory=SoftmaxOptions)
    latent_dim: int = 0
    rope_dim: int = 0
    expansions: int = 0  # heads in each part of a latent's expansion
    centred: bool = False


def layer_shape(config: ModelConfig, layer: int) -> LayerShape:
    spec, groups = config.spec(layer), config.group_sizes(layer)
    if spec.kind == "grouped":
        layout = SoftmaxOptions(**spec.options)
        owner = find_owner(config, layer, layout.share or 1)
        shape = LayerShape(spec.kind, groups, owner, 2, config.head_dim, layout=layout)
    elif spec.kind == "latent":
        c, r = spec.options["latent_dim"], spec.options["rope_dim"]
        shape = LayerShape(spec.kind, groups, layer, 1, c + r)
        shape = replace(shape, latent_dim=c, rope_dim=r, expansions=sum(groups))
    else:
        ranks = LowRankAttention.Options(**spec.options)
        c = ranks.rank or len(groups) * config.head_dim
        r = c // 4 * 2 * bool(config.rotary_dim) if ranks.rotary is None else ranks.rotary
        shape = LayerShape(spec.kind, (sum(groups),), layer, 1, c)
        shape = replace(shape, latent_dim=c, rope_dim=r, expansions=len(groups))
        shape = replace(shape, centred=ranks.centred)
    if not (groups and (bits := config.bits(shape.owner))):
        return shape
    return replace(shape, bits=bits if isinstance(bits, tuple) else (bits,) * shape.parts)


def attention_shapes(config: ModelConfig, layer: int) -> Shapes:
    shape, D, d = layer_shape(config, layer), config.width, config.head_dim
    H, G, n = sum(shape.groups), len(shape.groups), shape.features
    owns, low_rank = shape.owner == layer, shape.kind == "lowrank"
    turned = H * shape.rope_dim if shape.kind == "latent" else 0
    new = shape.parts * n * owns * (G if shape.kind == "grouped" else 1)
    found = module("qkv", (H * d + turned + new, D), config.bias or config.qkv_bias or low_rank)
    found |= module("out", (D, H * d), config.bias or low_rank)
    if shape.layout.gate:
        found |= module("gate", (H * d, D), config.bias)
    if shape.layout.qk_norm:
        found |= {f"{part}_norm.weight": (d,) for part in ("qk" if owns else "q")}
    if shape.latent_dim:
        parts = 3 if low_rank and shape.rope_dim else 2
        found["expand.weight"] = parts * shape.expansions * d, shape.latent_dim
    if shape.kind == "latent":
        found["latent_norm.weight"] = (shape.latent_dim,)
    if low_rank and shape.rope_dim:
        found["frequencies"] = (shape.rope_dim // 2,)
    if shape.centred:
        found["key_mean"] = (shape.expansions * d,)
    for part, bits in enumerate(shape.bits if owns else ()):
        codec: Shapes = {"centre": (G, 1, n), "basis": (G, n, n), "inverse": (G, n, n)}
        codec |= {"levels": (2**bits,), "nearest": (512,), "tries": (len(TRIES[bits]),)}
        found |= inside(f"quantiser.{part}", codec)
    return found


def module(name: str, weight: tuple[int, ...], bias: bool = False) -> Shapes:
    return inside(name, {"weight": weight, "bias": weight[:1]} if bias else {"weight": weight})


def inside(name: str, shapes: Shapes) -> Shapes:
    return {f"{name}.{key}": shape for key, shape in shapes.items()}


def has_stock_weights(model: GPT) -> bool:
    config = model.config
    D, hidden, gpt2 = config.width, config.mlp_width, config.block == "gpt2"
    stock = module("embed", (config.vocab_size, D)) | module("norm", (D,), gpt2)
    stock |= {} if config.tie_embeddings else module("head", (config.vocab_size, D))
    stock |= module("embed_positions", (config.context, D)) if gpt2 else {}
    block = module("attn_norm", (D,), gpt2) | module("mlp_norm", (D,), gpt2)
    block |= module("mlp.up", (hidden * (1 if gpt2 else 2), D), gpt2)
    block |= module("mlp.down", (D, hidden), gpt2)
    for layer in range(config.layers):
        stock |= inside(f"blocks.{layer}", block | inside("attn", attention_shapes(config, layer)))
    weights = model.state_dict()
    same = stock == {name: tuple(weight.shape) for name, weight in weights.items()}
    return same and all(weight.is_cpu and weight.is_contiguous() for weight in weights.values())
