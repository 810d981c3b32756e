"""The C step stands in only for the model that it was written for."""

import functools
import json
import shutil
from unittest import mock

import pytest
import torch

from headlab import checkpoint, native
from headlab.data import Tokenizer
from headlab.model import GroupedAttention, gpt, layers, softmax
from headlab.model.fast import kernels
from headlab.model.kinds import attention_class
from headlab.native import source, step
from tests.helpers import ROOT, needs_gcc, python, random_model

pytestmark = needs_gcc


def test_the_record_of_the_models_code_is_up_to_date():
    files = {
        file.relative_to(source.FOLDER).as_posix(): file for file in source.FOLDER.rglob("*.py")
    }
    digests = {name: source.code_digest(file.read_bytes()) for name, file in files.items()}
    recorded = json.loads(source.RECORD.read_bytes())
    assert digests == {name: each["code"] for name, each in recorded.items()}, (
        "model/ has changed, so PyTorch decodes. Make any change of arithmetic in headlab/native/ "
        "too, and then run: python -m headlab.native"
    )


CODE = b'''
class A:
    """Words."""
    def f(self, x, *, by=None):
        if x:
            x += 0  # why
        return f"{x!r:>{by}} {x:,} '{x['k']}'", [], 1.0
'''


def test_a_digest_follows_the_code_alone():
    digest = source.code_digest(CODE)
    assert digest == "7dffe9e3805309ce"  # on every version of Python
    for old, new in (b"Words", b"Others"), (b"  # why", b""), (b"\n", b"\r\n\r\n"), (b"+= ", b"+="):
        assert source.code_digest(CODE.replace(old, new)) == digest
    edits = (b"+= 0", b"+= 1"), (b"1.0", b"1"), (b"    return", b"        return"), (b"None", b"0")
    for old, new in edits:
        assert source.code_digest(CODE.replace(old, new)) != digest


def test_an_edit_that_shows_only_after_many_tokens_gives_the_uncached_text(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    for folder in "model", "data", "headlab":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignored)
    file, line = tmp_path / "model/kinds/grouped.py", "        k, v = self.remember("
    edit = "        q = q * (1 + (span.positions // 8).log1p())[:, None, :, None]\n"
    file.write_text(file.read_text("utf-8").replace(line, edit + line, 1), "utf-8")
    checkpoint.save(tmp_path / "run/last.ckpt", random_model(), Tokenizer.for_bytes())
    program = f"""
import runpy, sys
for more in [], ["--no-cache"]:
    sys.argv[1:] = ["--ckpt=run", "--temperature=0", "--max-new-tokens=30", "--ignore-eot", *more]
    runpy.run_path({str(ROOT / "sample.py")!r}, run_name="__main__")
    print("END")
runpy.run_module("headlab.native", run_name="__main__")
from headlab.native import source
print(source.difference())
"""
    result = python("-c", program, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    cached, uncached, renewed = result.stdout.split("END\n")
    assert cached == uncached
    assert result.stderr.count("PyTorch, which is slower: model/kinds/grouped.py is not the") == 1
    assert renewed.endswith("None\n")


def test_it_knows_every_option_of_the_built_in_kinds():
    for kind, options in step.KNOWN.items():
        assert set(options.split()) == set(attention_class(kind).layer_options()) - {"full_every"}


class Louder(layers.MLP):
    def forward(self, x):
        return 2 * super().forward(x)


@functools.wraps(GroupedAttention.mix)
def wrapped(*arguments):
    return 2 * wrapped.__wrapped__(*arguments)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (GroupedAttention, "mix", wrapped),
        (GroupedAttention, "forward", lambda self, x, *_: x),  # which it inherits
        (softmax, "attend", functools.partial(softmax.attend)),
        (kernels, "rms_norm", mock.Mock()),
        (layers.MLP, "gelu", staticmethod(torch.nn.functional.relu)),
        (gpt.GPT, "head_weight", property(lambda self: self.embed.weight)),
        (gpt, "MLP", Louder),
    ],
)
def test_what_was_replaced_while_python_runs_is_left_to_pytorch(monkeypatch, owner, name, value):
    model = random_model()
    assert native.why_not(model, 1) is None
    monkeypatch.setattr(owner, name, value, raising=False)
    assert f"{name} has been replaced" in native.why_not(model, 1)


def test_an_altered_model_is_left_to_pytorch(monkeypatch):
    hooked, narrowed, shortened, edited, mixed, patched, subclassed, turned = (
        random_model() for _ in range(8)
    )
    hooked.blocks[0].attn.out.register_forward_pre_hook(lambda *_: None)
    narrowed.blocks[1].mlp = random_model(mlp_width=8).blocks[1].mlp
    del shortened.blocks[1]
    edited.blocks[1].attn.window = 3
    mixed.blocks[1].mlp.bfloat16()
    patched.blocks[0].attn.mix = functools.partial(wrapped, patched.blocks[0].attn)
    subclassed.blocks[0].mlp = Louder(subclassed.config).eval()
    turned.head.weight.data = turned.head.weight.T.contiguous().T
    monkeypatch.setitem(step.KNOWN, "grouped", "window")
    cases = [
        ("'recurrent'", random_model("recurrent"), 1),
        ("'alternate'", random_model("alternate"), 1),
        ("attn.sink", random_model("gqa-sink"), 1),
        ("fp32, bf16 or fp16", random_model().double(), 1),
        ("training", random_model().train(), 1),
        ("16 rows", random_model(), 17),
        ("hooks", hooked, 1),
        ("blocks.1.mlp.up is not", narrowed, 1),
        ("blocks is not", shortened, 1),
        ("blocks.1.attn is not", edited, 1),
        ("blocks.1.mlp.up is not", mixed, 1),
        ("blocks.0.attn is not", patched, 1),
        ("blocks.0.mlp is not", subclassed, 1),
        ("contiguous", turned, 1),
        ("the model is not", torch.compile(random_model(), backend="eager").eval(), 1),
    ]
    for reason, model, batch in cases:
        assert reason in native.why_not(model, batch)
        assert native.make_step(model, model.new_cache(batch)) is None
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "hooks" in native.why_not(random_model(), 1)
