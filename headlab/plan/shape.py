"""All that `plan` needs to know of a model, and what follows from it."""

from dataclasses import dataclass, replace

from headlab.model import default_kv_heads


@dataclass(frozen=True)
class Layer:
    """One attention layer."""

    kind: str
    heads: int
    kv_heads: int | None  # None for MLA
    head_dim: int
    cached: int  # elements for each token
    mixing: int  # multiply-adds for each pair of a query token and a key token
    weights: int  # in its matrices
    vectors: int = 0  # in the biases of Q, K and V, and in MLA's norms
    window: int | None = None  # the most tokens that it keeps

    def kept(self, context: int) -> int:
        return min(context, self.window or context)


def grouped(
    width: int, heads: int, kv_heads: int, head_dim: int, bias: bool, value_dim: int | None = None
) -> Layer:
    value_dim = value_dim or head_dim
    kind = "mha" if kv_heads == heads else "mqa" if kv_heads == 1 else "gqa"
    cached, mixing = kv_heads * (head_dim + value_dim), heads * (head_dim + value_dim)
    biases = bias * (heads * head_dim + cached)
    return Layer(kind, heads, kv_heads, head_dim, cached, mixing, width * (mixing + cached), biases)


def latent(
    width: int,
    heads: int,
    head_dim: int,
    latent_dim: int,
    rope_dim: int,
    value_dim: int | None = None,
    query_rank: int = 0,  # 0: queries are not compressed
) -> Layer:
    value_dim = value_dim or head_dim
    cached, queries = latent_dim + rope_dim, heads * (head_dim + rope_dim)
    weights = query_rank * (width + queries) if query_rank else width * queries
    weights += width * cached + latent_dim * heads * (head_dim + value_dim)
    weights += heads * value_dim * width
    mixing = queries + heads * value_dim
    return Layer("mla", heads, None, head_dim, cached, mixing, weights, latent_dim + query_rank)


@dataclass(frozen=True)
class Parameters:
    """The size of a part of a model."""

    params: int
    multiplied: int  # the weights that each token is multiplied by
    idle: int = 0  # the parameters of the experts that a token does not visit


@dataclass(frozen=True)
class Shape:
    layers: tuple[Layer, ...]  # those that have a cache, or had one before pruning
    width: int = 0  # 0: not known
    bias: bool = False  # on Q, K and V
    context: int | None = None
    non_attention: Parameters | None = None  # None: it cannot be counted, and the notes say why
    notes: tuple[str, ...] = ()
    unverified: str | None = None  # what no test holds to a real cache

    @property
    def kind(self) -> str:
        return "+".join(dict.fromkeys(layer.kind for layer in self.layers))

    @property
    def params(self) -> int | None:
        attention = sum(layer.weights + layer.vectors for layer in self.layers)
        return self.non_attention.params + attention if self.non_attention else None

    def flops_per_token(self, context: int) -> int | None:
        """Forward, for a token that attends to a full context."""
        attention = sum(layer.weights + layer.mixing * layer.kept(context) for layer in self.layers)
        return 2 * (self.non_attention.multiplied + attention) if self.non_attention else None

    def cache_elements(self, context: int) -> int:
        return sum(layer.cached * layer.kept(context) for layer in self.layers)

    def as_kind(self, kind: str) -> "Shape | None":
        """The same query heads and MLP under another kind of attention. None if there is none."""
        layers = []
        for layer in self.layers:
            heads, d = layer.heads, layer.head_dim
            if not heads:  # pruned away
                continue
            shared = (layer.kind == "gqa" and layer.kv_heads) or default_kv_heads(heads)
            if kind == "mla":
                # DeepSeek's proportions, unless they would need more cache than GQA does.
                rope_dim = max(2, d // 4 * 2)
                latent_dim = max(1, min(4 * d, 2 * shared * d - rope_dim))
                new = latent(self.width, heads, d, latent_dim, rope_dim)
            else:
                kv_heads = {"mha": heads, "gqa": shared, "mqa": 1}[kind]
                new = grouped(self.width, heads, kv_heads, d, self.bias)
            layers.append(replace(new, window=layer.window))
        found = replace(self, layers=tuple(layers))
        return found if kind in found.kind else None
