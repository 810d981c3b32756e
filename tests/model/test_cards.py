"""What the model asks of each kind of card, with the card's answers faked."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from headlab.model.fast import kernels
from tests.helpers import KINDS, LAYOUTS, random_ids, random_model

# Compute capability, precision, and whether the build has the flash kernel
CARDS = {
    "H100": (9, torch.bfloat16, True),
    "H100 in fp32": (9, torch.float32, True),
    "T4": (7, torch.float16, True),
    "Windows": (8, torch.bfloat16, False),
}


def fake_card(monkeypatch, major=9, has_flash=True):
    monkeypatch.setattr(kernels, "on_cuda", lambda x: True)
    monkeypatch.setattr(kernels, "HAS_FLASH", has_flash)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))


def kernel_for(card, q, k, v, mask):
    """The rules by which PyTorch chooses on CUDA."""
    major, _, has_flash = CARDS[card]
    same_size = q.size(3) == k.size(3) == v.size(3)
    if has_flash and major >= 8 and q.element_size() == 2 and mask is None and same_size:
        return "flash"
    aligned = all(x.size(3) * x.element_size() % 16 == 0 for x in (q, k, v))
    return "efficient" if q.size(1) == k.size(1) and aligned else "T × T"


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gets_the_same_fused_kernel(kind, card, monkeypatch):
    major, dtype, has_flash = CARDS[card]
    model, ids = random_model(kind, head_dim=6).to(dtype), random_ids(2, 12)
    expected, calls, attention = model(ids), [], F.scaled_dot_product_attention

    def spy(q, k, v, mask, **options):
        calls.append((kernel_for(card, q, k, v, mask), k.size(1)))
        return attention(q, k, v, mask, **options)

    fake_card(monkeypatch, major, has_flash)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    tolerance = 1e-4 if dtype == torch.float32 else 0.3
    torch.testing.assert_close(model(ids), expected, atol=tolerance, rtol=0)
    kv_heads = model.config.kv_heads or 8
    assert set(calls) == {("flash", kv_heads) if card == "H100" else ("efficient", 8)}

    cache = model.new_cache(2)
    with torch.no_grad():
        pieces = [model(chunk, cache) for chunk in ids.split([6, 5, 1], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), expected, atol=tolerance, rtol=0)
    assert "T × T" not in dict(calls)


@pytest.mark.parametrize("path", ["cuda", "compiled"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_padded_vocabulary_changes_no_loss_or_gradient(path, smoothing, monkeypatch):
    model, ids = random_model(tie_embeddings=True), random_ids(3, 10)
    targets = ids.roll(1, 1).index_fill(1, torch.tensor([4]), -1)

    def results():
        losses = model(ids, targets=targets, label_smoothing=smoothing)
        return losses, torch.autograd.grad(losses[0], list(model.parameters()))

    expected, rows, pad = results(), [], F.pad
    if path == "cuda":
        fake_card(monkeypatch)
    else:
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(F, "pad", lambda *args: rows.append(len(pad(*args))) or pad(*args))
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert rows == [320]


def test_cudas_fp32_product_takes_these_arguments(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "float", None)  # the fallback would copy the weights
    a = torch.empty(2, 3, 4, device="meta", dtype=torch.bfloat16)
    with torch.no_grad():
        product = kernels.product_in_fp32(a, a.mT)
    assert (product.dtype, product.shape) == (torch.float32, (2, 3, 3))


@pytest.mark.parametrize("kind", [*KINDS, *LAYOUTS, "delta"])
@torch.no_grad()
def test_decoding_has_no_product_that_would_need_a_compiler(kind, monkeypatch):
    inner_sizes = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments, options=None):
            if operation.overloadpacket in (torch.ops.aten.bmm, torch.ops.aten.baddbmm):
                inner_sizes.append(arguments[-1].size(1))
            return operation(*arguments, **options or {})

    fake_card(monkeypatch)
    model = random_model(kind)
    cache = model.new_cache(2)
    with Products():
        for ids in random_ids(2, 3).split(1, 1):
            model(ids, cache)
    assert min(inner_sizes) > 1


def test_attention_with_a_mask_keeps_off_cudnn(monkeypatch):
    allowed, attention = set(), F.scaled_dot_product_attention

    def spy(q, k, v, mask, **options):
        allowed.add((mask is not None, torch.backends.cuda.cudnn_sdp_enabled()))
        return attention(q, k, v, mask, **options)

    fake_card(monkeypatch)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    random_model("window-mix").train()(random_ids(1, 30))
    assert allowed == {(False, True), (True, False)}
