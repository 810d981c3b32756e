"""Softmax attention with all its options, written from the formulas: a query at a time."""

import math

import torch


def frequency(config, pair, size):
    plain, scaling = config.rope_base ** (-2 * pair / size), config.rope_scaling
    wavelength = 2 * math.pi / plain
    if not scaling or wavelength < scaling.original_context / scaling.high:
        return plain
    if wavelength > scaling.original_context / scaling.low:
        return plain / scaling.factor
    smooth = (scaling.original_context / wavelength - scaling.low) / (scaling.high - scaling.low)
    return (1 - smooth) * plain / scaling.factor + smooth * plain


def turned(x, config, size):
    """RoPE on the first `size` features of x (T, heads, d), as products of complex numbers."""
    half = size // 2
    speeds = torch.tensor([frequency(config, n, size) for n in range(half)], dtype=torch.float64)
    turn = torch.exp(1j * torch.arange(len(x))[:, None, None] * speeds)
    z = torch.complex(x[..., :half], x[..., half:size]) * turn
    return torch.cat([z.real, z.imag, x[..., size:]], -1)


def norm(x, gain, eps=1e-5):
    return x if gain is None else x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gain


def convolved(x, taps):
    """x + conv(x), for x (T, channels). The last tap meets the token itself."""
    rows = []
    for t in range(len(x)):
        past = x[max(0, t + 1 - taps.size(2)) : t + 1]
        rows.append(x[t] + (past * taps[:, 0, -len(past) :].T).sum(0))
    return torch.stack(rows)


def grouped_heads(qkv, own, config, layer, kept):
    """q, k and v, each (T, H, d), and what a later layer may borrow."""
    groups, options = config.group_sizes(layer), config.spec(layer).options
    size = 0 if options.get("nope") else config.rotary_dim
    heads = qkv.view(len(qkv), -1, config.head_dim)
    q = turned(norm(heads[:, : sum(groups)], own.get("q_norm.weight")), config, size)
    assert heads.size(1) == sum(groups) + (0 if kept else 2 * len(groups))
    if not kept:
        k, v = heads[:, sum(groups) :].chunk(2, 1)
        kept = turned(norm(k, own.get("k_norm.weight")), config, size), v
    owners = [group for group, count in enumerate(groups) for _ in range(count)]
    return q, kept[0][:, owners], kept[1][:, owners], kept


def latent_heads(qkv, own, config, layer, kept):
    options, T, H, d = config.spec(layer).options, len(qkv), config.heads, config.head_dim
    r = options["rope_dim"]
    size = 0 if options.get("nope") else r
    q = torch.cat([qkv[:, : H * d].view(T, H, d), qkv[:, H * d : H * (d + r)].view(T, H, r)], 2)
    q = norm(q, own.get("q_norm.weight"))
    q = torch.cat([q[..., :d], turned(q[..., d:], config, size)], 2)
    rest = qkv[:, H * (d + r) :]
    assert rest.size(1) == (0 if kept else r + options["latent_dim"])
    if not kept:
        k_rope = turned(norm(rest[:, None, :r], own.get("k_norm.weight")), config, size)
        kept = norm(rest[:, r:], own["latent_norm.weight"], 1e-6), k_rope
    k, v = (kept[0] @ own["expand.weight"].T).view(T, 2, H, d).unbind(1)
    return q, torch.cat([k, kept[1].expand(T, H, r)], 2), v, kept


def plain_loop(model, ids):
    """One row's logits."""
    config, T = model.config, len(ids)
    x, count, kept = model.embed.weight[ids], {}, {}
    for layer, block in enumerate(model.blocks):
        spec, own = config.spec(layer), dict(block.attn.named_parameters())
        options = spec.options
        assert ("q_norm.weight" in own) == ("qk_norm" in options)
        h = norm(x, block.attn_norm.weight)
        qkv = h @ own["qkv.weight"].T + own.get("qkv.bias", 0)
        qkv = convolved(qkv, own["conv.weight"]) if "conv" in options else qkv
        count[spec] = count.get(spec, -1) + 1  # like layers before this one
        borrowed = kept[spec] if count[spec] % options.get("share", 1) else None
        heads = latent_heads if spec.kind == "latent" else grouped_heads
        q, k, v, kept[spec] = heads(qkv, own, config, layer, borrowed)
        rows = []
        for t in range(T):
            seen = slice(max(0, t - options.get("window", T) + 1), t + 1)
            e = ((k[seen] * q[t]).sum(-1) / math.sqrt(q.size(2))).exp()
            p = e / (e.sum(0) + (own["sinks"].exp() if "sink" in options else 0))
            rows.append((p[..., None] * v[seen]).sum(0).flatten())
        y = torch.stack(rows)
        y = y * (h @ own["gate.weight"].T).sigmoid() if "gate" in options else y
        x = x + y @ own["out.weight"].T
        x = x + block.mlp(block.mlp_norm(x))
    return norm(x, model.norm.weight) @ model.head_weight.T
