"""`import headlab.hf` lets transformers' Auto classes load an export whose model_type is headlab.

The network is our GPT, and `generate` decodes as sample.py does, with our cache.
"""

from typing import Any

import torch
import transformers
from torch import Tensor

from headlab.errors import UserError
from headlab.model import GPT, Generation, Sampling
from headlab.pretrained.configs import HeadlabConfig, import_config


class HeadlabCache:
    """What `generate` carries from step to step."""

    is_compileable = is_croppable = False

    def __init__(self, model: GPT, capacity: int) -> None:
        self.model, self.capacity, self.seen = model, capacity, 0

    def get_seq_length(self) -> int:
        return self.seen  # padding included

    def next_logits(self, ids: Tensor, real: Tensor) -> Tensor:
        """(B, V), after the ids (B, T) that are not padding."""
        rows = [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]
        if self.seen:
            for row, tokens in enumerate(rows):
                for token in tokens:
                    self.generation.append(row, token)
        else:
            new_tokens = self.capacity - ids.size(1)
            self.generation: Generation = Generation(self.model, rows, new_tokens, Sampling())
        self.seen += ids.size(1)
        return self.generation.next_logits()


class HeadlabForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    config_class = HeadlabConfig
    base_model_prefix, _input_embed_layer = "model", "embed"

    def __init__(self, config: HeadlabConfig) -> None:
        super().__init__(config)
        # Some buffers are made in fp32, whatever dtype transformers has set.
        self.model = GPT(import_config(config.to_dict()), seed=None).to(torch.get_default_dtype())
        self.post_init()

    @transformers.utils.can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: HeadlabCache | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | None = None,
        tokenizer: Any = None,  # generate passes on the one that `stop_strings` needs
        **others: Any,
    ) -> Any:
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        real, loss = real[:, -input_ids.size(1) :], None
        if isinstance(cache, HeadlabCache) and logits_to_keep == 1:  # as generate calls it
            others["use_cache"] = None
        else:
            others["cache"] = cache
        for name, value in others.items():
            if value is not None and value is not False:
                raise UserError(
                    f"a headlab model does not take {name} here. It takes input_ids, "
                    "attention_mask and labels, and generate makes its own cache. "
                    "For more, use the GPT inside it, which is `.model`"
                )
        if cache:
            logits = cache.next_logits(input_ids, real.bool())[:, None]
        elif attention_mask is None:
            logits = self.model(input_ids)
        else:  # padding moves to the end of its row, where no token sees it, and then back
            order = real.argsort(descending=True, stable=True)
            logits = self.model(input_ids.gather(1, order))
            logits = logits.take_along_dim(order.argsort()[..., None], 1)
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.size(-1), num_items_in_batch)
        return transformers.modeling_outputs.CausalLMOutputWithPast(
            loss, logits[:, -logits_to_keep:], cache
        )

    def _prepare_cache_for_generation(
        self, settings: Any, inputs: dict[str, Any], mode: str, batch: int, capacity: int
    ) -> None:
        # Our cache can neither swap rows nor take tokens back, so other searches go without.
        settings.use_cache &= mode in ("greedy_search", "sample")
        if settings.use_cache:
            inputs.setdefault("cache", HeadlabCache(self.model, capacity))


transformers.AutoModelForCausalLM.register(HeadlabConfig, HeadlabForCausalLM)
