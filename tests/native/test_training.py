"""The training kernels in C, against the PyTorch functions that they replace, in float64."""

import platform
import re
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch.utils.checkpoint import checkpoint

from headlab.model import ModelConfig, attend, rope, window
from headlab.model.conv import ShortConv
from headlab.model.fast import kernels
from headlab.model.fast.loss import linear_cross_entropy
from headlab.model.kinds import delta
from headlab.model.layers import MLP, swiglu
from headlab.native import source, training
from headlab.native.training import training_kernels
from tests.helpers import KINDS, LAYOUTS, needs_gcc, random_ids, random_model

pytestmark = needs_gcc
SIZES = st.tuples(*(st.integers(1, most) for most in (3, 41, 3, 4, 19, 19)))


@pytest.fixture(autouse=True, scope="module")
def however_few_tokens():
    with mock.patch.object(training, "LEAST_TOKENS", 0):
        yield


def operations(B, T, G, group, dk, dv):
    """Each kernel's function in model/, with random arguments. Some are not contiguous."""
    torch.manual_seed(T)
    H, r = G * group, torch.randn
    q, k, v = r(B, T, H, dk).transpose(1, 2), r(B, G, T, dk), r(B, G, T, 2 * dv)[..., ::2]
    places, softmax = torch.arange(T)[None], partial(attend, scale=0.7)
    unit, gates = F.normalize(r(B, H, T, dk), dim=3), torch.rand(2, B, H, T, 1)
    return [
        (kernels.causal_attention, q, k, v, 0.7),
        (window.attend_window, q, k, v, places, dv, softmax),
        (delta.chunked, q, unit, r(B, H, T, dv), 2 * gates[0], gates[1].log(), None),
        (kernels.rms_norm, r(B, T, H, dk), r(dk), 0.01),
        (convolve, r(B, T, H * dk), r(H * dk, 1, dv), G == 1),
        (swiglu, 5 * r(B, T, 2 * H * dv)),
        (mlp, r(B, T, 64 * G), r(2 * H * dv, 64 * G), r(64 * G, H * dv)),
    ]


def convolve(x, weight, residual):
    module = ShortConv(x.size(2), weight.size(2), residual)
    return torch.func.functional_call(module, {"weight": weight}, x)


def mlp(x, up, down):
    module = MLP(ModelConfig(8, 8, 1, width=x.size(-1), heads=1, mlp_width=down.size(1)))
    return torch.func.functional_call(module, {"up.weight": up / 4, "down.weight": down}, x)


def results(function, *arguments, dtype=torch.float32):
    """The output, and the gradient of each tensor."""
    floats = [torch.is_tensor(x) and x.is_floating_point() for x in arguments]
    pairs = list(zip(arguments, floats, strict=True))
    arguments = [x.detach().to(dtype).requires_grad_() if is_float else x for x, is_float in pairs]
    y = function(*arguments)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    inputs = [x for x, is_float in zip(arguments, floats, strict=True) if is_float]
    return y.detach(), *torch.autograd.grad(y, inputs, dy)


def spy():
    return mock.patch.object(training, "run", wraps=training.run)


def assert_equal_to_pytorch(sizes):
    with training_kernels():
        for case in operations(*sizes):
            with spy() as run:
                found = results(*case)
                expected = results(*case, dtype=torch.float64)
            assert run.call_count == 2  # forward and backward, and in fp32 only
            for actual, exact in zip(found, expected, strict=True):
                limit = 1e-5 * max(1, exact.abs().max())
                torch.testing.assert_close(actual.double(), exact, atol=limit, rtol=0)


@settings(max_examples=25)
@given(SIZES)
def test_values_and_gradients_of_any_shape(sizes):
    assert_equal_to_pytorch(sizes)


@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(2, 200), st.sampled_from([1, 3]))
def test_the_loss_and_its_gradients(tokens, vocab_size, threads):
    torch.manual_seed(tokens)
    x, weight = torch.randn(1, tokens, 128), torch.randn(vocab_size, 128)
    targets = torch.randint(-vocab_size, vocab_size, (1, tokens)).clamp(min=-1)

    def plain(x, weight):
        return F.cross_entropy(x[0] @ weight.T, targets[0], ignore_index=-1, reduction="sum")

    def ours(x, weight):
        return linear_cross_entropy(x, weight, targets, 0.0)[0]

    with training_kernels(), spy() as run, mock.patch("torch.get_num_threads", lambda: threads):
        found = results(ours, x, weight)
        with torch.no_grad():
            assert ours(x, weight) == found[0]
        assert ours(x, weight * torch.nan).isnan() == (targets >= 0).any()
    assert run.call_count == 3
    expected = [each.float() for each in results(plain, x, weight, dtype=torch.float64)]
    torch.testing.assert_close(list(found), expected, atol=2e-4, rtol=1e-5)


@settings(max_examples=15)
@given(SIZES, st.booleans())
def test_rotation_and_its_gradient(sizes, each_row_its_own):
    B, T, G, _, half, _ = sizes
    by = rope.rotation(torch.randint(99, (B if each_row_its_own else 1, T)), 2 * half, 100.0)
    case = partial(rope.rotate, by=by), torch.randn(B, T, G, 2 * half)
    with training_kernels(), spy() as run:
        torch.testing.assert_close(results(lambda x: rope.rotate(x, by), case[1]), results(*case))
    assert run.call_count == 2  # a call by keyword is left to PyTorch


def test_a_hook_within_the_mlp_is_still_called():
    module, seen = MLP(ModelConfig(8, 8, 1, width=64, heads=1)), []
    module.up.register_forward_hook(lambda *_: seen.append(True))
    with training_kernels():
        module(torch.randn(2, 9, 64))
    assert seen


def assert_the_same_on_three_threads(monkeypatch):
    with training_kernels():
        cases = operations(7, 130, 2, 2, 8, 8)[:-1]  # the MLP's tasks follow the threads
        alone = [results(*case) for case in cases]
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # only the kernels ask
        with spy() as run:
            torch.testing.assert_close([results(*case) for case in cases], alone, atol=0, rtol=0)
        assert run.call_count == 2 * len(cases)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    assert_the_same_on_three_threads(monkeypatch)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_with_four_lanes_as_on_a_mac(monkeypatch):
    x86 = platform.machine() == "x86_64"
    monkeypatch.setenv("HEADLAB_CC", "clang -mno-avx2" if x86 else "clang")
    assert_equal_to_pytorch((2, 37, 3, 2, 12, 5))
    assert_the_same_on_three_threads(monkeypatch)


def test_a_nan_in_any_input_reaches_the_output():
    with training_kernels():
        for function, *arguments in operations(2, 20, 2, 2, 8, 8):
            for n, x in enumerate(arguments):
                if torch.is_tensor(x) and x.is_floating_point():
                    spoilt = x.contiguous().clone()
                    spoilt.view(-1)[3] = torch.nan
                    y, *_ = results(function, *arguments[:n], spoilt, *arguments[n + 1 :])
                    assert y.isnan().any(), (function.__name__, n)


def gradients(model, run=lambda model, ids: model(ids)):
    loss = run(model.train(), random_ids(2, 30)).square().mean()
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("kind", [*KINDS, *LAYOUTS, "lowrank", "delta-negative+gqa", "pruned"])
def test_a_models_gradients_with_and_without_recomputation(kind):
    shape = {"groups": ((3, 1), (2,))} if kind == "pruned" else {"kind": kind}
    model = random_model(**shape)
    expected = gradients(model)
    with training_kernels(), spy() as run:
        found = gradients(model)
        again = gradients(model, partial(checkpoint, use_reentrant=False))
    assert "attention" in {call.args[0][0] for call in run.call_args_list}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(again, found, atol=0, rtol=0)


def runs_in_c():
    with training_kernels(), spy() as run:
        random_model()(random_ids(2, 9))
    assert not kernels.STAND_INS
    return run.called


@pytest.mark.parametrize("compiler", ["none", "no-such-compiler"])
def test_pytorch_trains_where_there_is_no_compiler(compiler, monkeypatch):
    monkeypatch.setenv("HEADLAB_CC", compiler)
    assert not runs_in_c()


def test_shapes_that_c_would_misread_are_left_to_pytorch():
    q, k = torch.randn(2, 4, 9, 8), torch.randn(1, 2, 9, 8)  # one row of keys serves both
    with training_kernels(), spy() as run:
        attend(q, k, k, None, 1.0)
        kernels.rms_norm(q[0, 0, 0], torch.ones(8), 0.1)
        rope.rotate(q[:, :1], None)
        swiglu(q[:, :0])
    assert not run.called


def test_pytorch_trains_under_autocast():
    with torch.autocast("cpu"):
        assert not runs_in_c()


@pytest.mark.parametrize(
    ("file", "off"),
    [
        ("attention.py", {"attend_window"}),
        ("layers.py", {"MLP.forward", "swiglu"}),
        ("gpt.py", set()),
    ],
)
def test_an_edit_switches_off_the_kernels_that_would_hide_it(file, off, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FOLDER", shutil.copytree(source.FOLDER, tmp_path / "model"))
    with (source.FOLDER / file).open("a") as edited:
        edited.write("CHANGED = True\n")
    with training_kernels():
        assert training.KERNELS.keys() - kernels.STAND_INS == off


def test_each_watches_the_file_of_what_it_replaces():
    for name, (_, file, *_) in training.KERNELS.items():
        marked = rf"replaceable\s+def {name.rpartition('.')[2]}\("
        assert re.search(marked, (source.FOLDER / file).read_text())
