"""The shape of a config.json, measured on the model that transformers builds from it.

That model lies on the meta device, where tensors have shapes and no memory. It reads one token,
and what its cache then holds is the cost. A folder's own code never runs.
"""

import math
import re
from dataclasses import fields, replace
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from headlab.errors import UserError
from headlab.files import user_path
from headlab.model import LayerSpec, ModelConfig
from headlab.model.errors import LIMITS
from headlab.pretrained.configs import import_config, shortest_repeat, their_config
from headlab.pretrained.families import DELTA, LATENT, Settings
from headlab.pretrained.source import Source, read_json

from .shape import UNVERIFIED, Layer, Parameters, Shape, count, from_model, kind_of

TEXT_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
# A multimodal model's file may leave even these to the defaults. In another, that is a mistake.
FOR_CACHE = ("num_hidden_layers", "num_attention_heads", "hidden_size")
FOR_WEIGHTS = ("vocab_size", "intermediate_size", "num_experts_per_tok")
# Settings that speak of another attention than the model_type has.
CHANGES_CACHE = re.compile(
    r"(^|_)(kv|loops)(_(?!channels)|$)|compress|(cross|linear)_att|mamba_d|attention_window"
)
IGNORED = re.compile("implementation$|^text_config$")  # the first could name a kernel to download
LAYER = re.compile(r"(?!.*(?:image|audio))\D*\.(\d+)\..*")  # the name of a module in one
MIXER = re.compile(r"(Attention|MLA|Mixer|DeltaNet|ShortConv)$")  # a layer's attention, by class


class WithoutValues(TorchDispatchMode):
    """Code that asks for a tensor's value, as some kinds of RoPE do, gets 0."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 0 if func is torch.ops.aten._local_scalar_dense.default else func(*args, **kwargs)


def from_file(model: str) -> Shape:
    is_file = model.lower().endswith(".json")
    settings = read_json(user_path(model)) if is_file else Source(model).config()
    try:
        if settings.get("model_type") == "headlab":
            return from_model(import_config(settings))
        return from_config(settings)
    except (ValueError, AttributeError, LookupError) as error:  # families spell things many ways
        raise UserError(
            f"cannot plan {model}: {error}. Describe the model with --layers, --heads, "
            "--head-dim and --layout instead"
        ) from None


def from_config(settings: Settings) -> Shape:
    notes, needed = [], [*FOR_CACHE, *FOR_WEIGHTS]
    for key in TEXT_MODELS:
        if isinstance(settings.get(key), dict):
            if not is_known(settings):
                notes.append(f"{UNVERIFIED}, since transformers knows only its language model.")
            elif "model_type" not in settings[key]:
                settings = their_config(settings).to_dict()  # which names it
            notes.append(f"Only the language model under {key} is counted.")
            settings, needed = settings[key], []
    config = read_settings(settings)
    given = {*settings, *(key for key, own in config.attribute_map.items() if own in settings)}
    missing = [key for key in needed if key in own_keys(config) - given]
    if missing and missing[0] in FOR_CACHE:
        raise UserError(f"it gives no {missing[0]}")
    model, cache = run_one_token(config)
    layers, specs, inside = read_layers(model, cache)
    if "sliding_window" not in own_keys(config) and settings.get("sliding_window"):
        notes.append(f"{UNVERIFIED}, since {config.model_type} has no sliding_window of its own.")
    if settings.get("quantization_config"):
        notes.append("The model is quantised, and its weights are sized here at --dtype.")
    if missing:
        notes.append(f"Parameters and FLOPs are not counted: the file gives no {missing[0]}.")
    rest = None if missing else count_rest(model, inside)
    first = max(layers, key=lambda layer: layer.per_token > 0)
    biases = [name for name, p in model.named_parameters() if p in inside and ".bias" in name]
    nearest = ModelConfig(
        vocab_size=1,
        context=1,
        layers=len(layers),
        width=config.hidden_size,
        heads=first.heads,
        head_dim=first.head_dim,
        pattern=shortest_repeat(specs),
        block="gpt2" if any(not re.search("[qkv]_proj|conv", name) for name in biases) else "llama",
        qkv_bias=any("q_proj" in name for name in biases),
    )
    context = getattr(config, "max_position_embeddings", None)
    indexer = sum(t.size(-1) for held in cache.layers for t in stored(held, "compressed_states"))
    return Shape(layers, nearest, rest, context, notes, indexer)


def is_known(settings: Settings) -> bool:
    """With auto_map, a class of the folder's own can stand behind a familiar model_type."""
    classes = settings.get("architectures") if settings.get("auto_map") else None
    own_class = isinstance(classes, list) and not set(map(str, classes)) <= set(dir(transformers))
    return str(settings.get("model_type")) in transformers.CONFIG_MAPPING and not own_class


def own_keys(config: Any) -> set[str]:
    return {field.name for field in fields(config)} | set(config.attribute_map)


def read_settings(settings: Settings) -> Any:
    if not is_known(settings):
        name = settings.get("model_type")
        raise UserError(f"the attention of this model (model_type {name!r:.100}) is not known")
    config = their_config({k: v for k, v in settings.items() if not IGNORED.search(k)})
    if config.is_encoder_decoder or settings.get("use_bidirectional_attention") is True:
        raise UserError("it is not a decoder-only model")
    own, config = own_keys(config), config.get_text_config()
    if (layers := getattr(config, "num_hidden_layers", 0)) > LIMITS["layers"]:
        raise UserError(f"it has more than {LIMITS['layers']:,} layers")
    if getattr(config, "num_experts_per_tok", 1) is None:
        config.num_experts_per_tok = 1  # or it would not run
    for key, value in settings.items():
        per_layer = isinstance(value, list) and len(value) == layers > 2
        foreign = key not in (own | {"layer_types"}) - {"cross_attention_layers"}
        if value and foreign and (per_layer or CHANGES_CACHE.search(key)):
            raise UserError(f"it sets {key!r:.100}, which can change the cache and is not read")
    return config


def run_one_token(config: Any) -> tuple[Any, Any]:
    """The model without its output head, and its cache."""
    transformers.logging.set_verbosity_error()  # it would advise faster kernels
    plain = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
    token = torch.zeros(1, 1, dtype=torch.long, device="meta")
    try:
        # Offline, since merely importing some families would download compiled kernels.
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), torch.device("meta"):
            model = transformers.AutoModel.from_config(
                config, dtype=torch.bfloat16, trust_remote_code=False, **plain
            )
        with torch.no_grad(), WithoutValues():  # type: ignore[no-untyped-call]
            output = model.eval()(token, use_cache=True)
    except Exception as error:  # a family's code can raise anything
        raise UserError(f"transformers cannot run its shape ({error!s:.200})") from None
    for value in output.values():
        if type(value) is transformers.DynamicCache:
            return model, value
    raise UserError("it is not a decoder-only model with a cache of the usual kind")


def read_layers(model: Any, cache: Any) -> tuple[list[Layer], list[LayerSpec], set[nn.Parameter]]:
    """Those that keep or read a cache, headlab's nearest to each, and all their parameters."""
    owned: dict[int, set[nn.Parameter]] = {}
    for name, module in model.named_modules():
        if MIXER.search(type(module).__name__) and (number := LAYER.fullmatch(name)):
            owned.setdefault(int(number[1]), set()).update(module.parameters())
    layers, specs = [], []
    lenders = len(cache.layers) - (getattr(model.config, "num_kv_shared_layers", 0) or 0)
    for index, parameters in owned.items():
        source = index
        if index >= lenders:  # it reads the last cache of its own type
            types = model.config.layer_types
            source = max(n for n in range(lenders) if types[n] == types[index])
        spec, layer = measure(model.config.per_layer_config[source], cache.layers[source])
        if source != index:
            layer = replace(layer, per_token=0, borrowed=layer.per_token)
        layers.append(replace(layer, params=count(parameters)))
        specs.append(spec)
    if len(layers) < sum(type(held).__name__ != "DummyLayer" for held in cache.layers):
        raise UserError("plan cannot tell which modules are its attention")
    return layers, specs, set().union(*owned.values())


def stored(held: Any, name: str) -> list[torch.Tensor]:
    """What one layer's part of the cache keeps under this name, beside its keys and values."""
    return [tensor for tensor in getattr(held, name, {}).values() if tensor is not None]


def measure(config: Any, held: Any) -> tuple[LayerSpec, Layer]:
    """From one layer's part of the cache. The parameters are left for the caller."""
    # transformers keeps one token more of a convolution than the next step needs.
    state = [t[..., 1:] for t in stored(held, "conv_states")] + stored(held, "recurrent_states")
    fp32 = sum(t.numel() for t in state if t.dtype == torch.float32)
    heads = getattr(config, "num_attention_heads", 1)
    layer = Layer(
        kind="recurrent",
        heads=heads,
        head_dim=config.hidden_size // heads,
        params=Parameters(0, 0),
        fixed=count(state).total,
        fixed_fp32=fp32,
        flops_per_token=6 * fp32,
    )
    if state and getattr(held, "keys", None) is None:
        if not hasattr(config, DELTA["value_heads"]):
            return LayerSpec("delta"), layer
        spec = LayerSpec("delta", {name: getattr(config, key) for name, key in DELTA.items()})
        alone = ModelConfig(1, 1, 1, 1, heads=1, head_dim=2, pattern=(spec,))
        return spec, from_model(alone).layers[0]
    if held.keys is None or stored(held, "compression_tails"):
        raise UserError("its cache is of a kind that plan does not know")
    options: Settings = {"window": getattr(held, "sliding_window", None)}
    if getattr(config, "kv_lora_rank", None):
        sizes = {name: getattr(config, key) for name, key in LATENT.items()}
        spec, kv_heads = LayerSpec("latent", options | sizes), None
        per_token = vector = sum(sizes.values())
        head_dim = config.qk_nope_head_dim
        both = head_dim + config.qk_rope_head_dim + config.v_head_dim  # a head's key and value
    else:
        _, kv_heads, _, head_dim = held.keys.shape
        if getattr(config, "new_decoder_architecture", False):  # Falcon caches a copy for each head
            kv_heads = config.num_kv_heads
        spec, both = LayerSpec("grouped", options, kv_heads), head_dim + held.values.size(3)
        per_token, vector = kv_heads * both, math.gcd(head_dim, both)
    return spec, replace(
        layer,
        **options,
        kind=kind_of(spec, heads, None),
        kv_heads=kv_heads,
        head_dim=head_dim,
        per_token=per_token,
        vector=vector,
        flops_per_pair=2 * heads * both,
    )


def count_rest(model: Any, inside: set[nn.Parameter]) -> Parameters:
    rest = set(model.parameters()) - inside
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head, idle = model.get_input_embeddings().weight.numel(), 0
    untied = 0 if getattr(model.config, "tie_word_embeddings", False) else head
    for name, weight in model.named_parameters():
        if re.search(r"\.experts\.\D", name):  # stacked, with one for each expert
            idle += (len(weight) - model.config.num_experts_per_tok) * weight[0].numel()
    multiplied = count(rest - tables).multiplied + head - idle
    return Parameters(count(rest).total + untied, multiplied, idle)
