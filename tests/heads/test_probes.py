import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from headlab.errors import UserError
from headlab.heads import attention_patterns, head_importance, remove_heads
from headlab.heads.probes import residual_stream, sensitivity
from headlab.model import GroupedAttention, attend
from headlab.model.softmax import SoftmaxAttention
from tests.helpers import KINDS, LAYOUTS, random_ids, random_model


@pytest.mark.parametrize("gone", [[], [(0, 1), (0, 2), (0, 7)]], ids=["whole", "uneven"])
@pytest.mark.parametrize("kind", KINDS)
def test_patterns_are_the_weights_that_the_fused_kernel_applies(kind, gone):
    model, ids = remove_heads(random_model(kind), gone), random_ids(2, 12)
    patterns = attention_patterns(model, ids)
    calls = []
    for attention in model.attentions:
        attention.register_forward_pre_hook(lambda module, args: calls.append((module, args)))
    model(ids)
    layers = patterns.split([attention.heads for attention in model.attentions], 1)
    for (attention, (x, span, _)), weights in zip(calls, layers, strict=True):
        v = attention.project(x, span.rotation)[2]
        if kind != "mla":
            v = v[:, [group for group, size in enumerate(attention.groups) for _ in range(size)]]
        assert_close(weights @ v, attention.mix(x, span, None), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("block", ["llama", "gpt2"])
def test_the_terms_of_the_stream_add_up_to_the_logits(block):
    model, ids = random_model(block=block), random_ids(2, 12)
    terms = residual_stream(model, ids)
    assert len(terms) == 5
    assert_close(model.logits(terms.sum(0)), model(ids), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_importance_matches_finite_differences(kind):
    model, windows, step = random_model(kind).double(), random_ids(3, 13), 1e-5

    def losses(attention, head, gate):
        columns = attention.out.weight[:, 8 * head : 8 * head + 8]
        columns *= gate
        logits = model(windows[:, :-1])
        columns /= gate
        return torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:], reduction="none").mean(
            1
        )

    slopes = torch.stack(
        [
            (losses(attention, head, 1 + step) - losses(attention, head, 1 - step)) / (2 * step)
            for attention in model.attentions
            for head in range(8)
        ]
    )
    assert ((slopes.amax(1) > 0) & (slopes.amin(1) < 0)).any(), "signs must differ among examples"
    expected = slopes.abs().mean(1).view(2, 8)
    assert_close(sensitivity(model, windows), expected.flatten(), atol=1e-7, rtol=1e-5)
    normalised = expected / expected.norm(dim=1, keepdim=True)
    assert_close(head_importance(model, windows), normalised.flatten(), atol=1e-6, rtol=1e-5)


def test_probes_leave_the_model_as_it_was():
    model, ids = random_model(), random_ids(2, 12)
    model.embed.weight.requires_grad_(False)
    for probe in (attention_patterns, residual_stream, head_importance):
        probe(model, ids)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any("attend_to" in vars(attention) for attention in model.attentions)
    for name, parameter in model.named_parameters():
        assert parameter.grad is None
        assert parameter.requires_grad == (name != "embed.weight")


@pytest.mark.parametrize("layout", [*LAYOUTS, "gqa-nope+mla-nope"])
@torch.no_grad()
def test_a_layouts_pattern_is_the_one_that_its_layers_use(layout, monkeypatch):
    """Given one-hot values, a layer's attention returns its weights, sinks' share and all."""
    model, ids, used = random_model(layout), random_ids(1, 20), []

    def spy(self, q, k, v, span):
        one_hot = F.pad(torch.eye(20), (0, -20 % v.size(3))).split(v.size(3), 1)
        parts = [attend_to(self, q, k, part.expand_as(v).contiguous(), span) for part in one_hot]
        used.append(torch.cat(parts, 3)[..., :20])
        return attend_to(self, q, k, v, span)

    attend_to = SoftmaxAttention.attend_to
    monkeypatch.setattr(SoftmaxAttention, "attend_to", spy)
    assert_close(attention_patterns(model, ids), torch.cat(used, 1), atol=1e-5, rtol=1e-4)


def test_an_edit_to_the_model_is_followed_or_refused(monkeypatch):
    model, sharper, ids = random_model(), random_model(), random_ids(2, 12)
    for attention in sharper.attentions:
        attention.qkv.weight.data[:64] *= 2
    expected = attention_patterns(sharper, ids)

    def mix(self, x, span, state):
        q, k, v = self.project(x, span.rotation)
        return self.attend_to(2 * q, k, v, span)

    def attend_to(self, q, k, v, span):
        return attend(q, k, v, None, 1.2 * self.scale)

    def past_attend_to(self, x, span, state):
        return attend(*self.project(x, span.rotation), None, self.scale)

    monkeypatch.setattr(GroupedAttention, "mix", mix)
    assert_close(attention_patterns(model, ids), expected)
    for name, edit in [("attend_to", attend_to), ("mix", past_attend_to)]:
        monkeypatch.setattr(GroupedAttention, name, edit)
        with pytest.raises(UserError, match="If you edited model/"):
            attention_patterns(model, ids)


@pytest.mark.parametrize("layout", ["gqa", "mla-options"])
def test_a_16_bit_model_has_patterns_too(layout):
    model, ids = random_model(layout), random_ids(2, 20)
    exact = attention_patterns(model, ids)
    assert_close(attention_patterns(model.bfloat16(), ids), exact, atol=0.15, rtol=0)
