import json

import pytest
import torch
import torch.nn.functional as F

from headlab import checkpoint
from headlab.commands import bench, evaluate, export
from headlab.data import Tokenizer
from headlab.heads.probes import attention_patterns
from headlab.model import GroupedAttention, ModelError, Span, attend
from headlab.model.kinds import KINDS as ATTENTION
from headlab.tools.compress.bits import calibrate, with_cache_bits
from headlab.tools.evaluation import mean_loss
from tests.helpers import random_ids, random_model, run_main
from tests.training.support import run_script, summary, train, write_text


@torch.no_grad()
def divergence(model, other, ids, first=0):
    span = Span(first + torch.arange(ids.size(1))[None], ids.size(1), 0)
    p, q = (m.logits(m.features(ids, None, span)).log_softmax(-1) for m in (model, other))
    return F.kl_div(q, p, log_target=True, reduction="sum").item() / ids.numel()


def with_key_bias(channels, **changes):
    """Two channels of each key are far from 0, as in Qwen2."""
    model = random_model(qkv_bias=True, head_dim=32, **changes)
    for attention in model.attentions:
        attention.qkv.weight.data /= 2
        attention.qkv.bias.data.view(12, 32)[8:10, channels] = 20
    return model


def test_huge_key_channels_need_no_calibration():
    model, ids = with_key_bias([15, 31]), random_ids(8, 32)
    plain = with_key_bias([])
    assert divergence(model, with_cache_bits(model, 4), ids) < 2 * divergence(
        plain, with_cache_bits(plain, 4), ids
    )


@torch.no_grad()
def move_scale(attention, where, factor):
    """Make two cached channels larger, and what reads them smaller. The logits stay the same."""
    pair = [3, 19]  # RoPE turns them together
    if where == "gain":
        cached, readers = attention.k_norm.weight[None], attention.q_norm.weight[None]
    elif where == "latent":
        cached, readers, pair = attention.latent_norm.weight[None], attention.expand.weight, [3, 9]
    else:
        q, k, v = attention.qkv.weight.view(12, 32, 32).split([8, 2, 2])
        cached, readers = (k, q) if where == "keys" else (v, attention.out.weight.view(-1, 32))
    cached[:, pair] *= factor
    readers[:, pair] /= factor


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    ("kind", "where", "factor"),
    [
        ("gqa", "keys", 64),
        ("gqa", "keys", 1 / 64),
        ("gqa", "values", 300),
        ("gqa-qk_norm", "gain", 20),
        ("mla", "latent", 64),
    ],
)
def test_outlier_channels_cost_next_to_nothing(kind, where, factor, calibrated):
    def cost(model):
        calibration = calibrate(model, random_ids(8, 33, seed=1)).fit if calibrated else None
        return divergence(model, with_cache_bits(model, 4, calibration), ids)

    plain, model = (random_model(kind, head_dim=32) for _ in range(2))
    ids = random_ids(16, 32)
    for attention in model.attentions:
        move_scale(attention, where, factor)
    assert divergence(plain, model, ids) < 1e-6
    assert cost(model) < 1.3 * cost(plain)


def test_outliers_that_no_scaling_can_tame_are_refused_until_there_are_bits_enough():
    model = random_model(head_dim=32)
    model.attentions[1].qkv.weight.data.view(12, 32, 32)[8:10, [3, 19]] *= 64
    with pytest.raises(ModelError, match=r"layer 1.* 4 bits.*convert --ratio"):
        with_cache_bits(model, 4)
    assert divergence(model, with_cache_bits(model, 8), random_ids(8, 32)) < 0.01


@pytest.mark.parametrize("kind", ["gqa", "mla", "lowrank", "shared"])
def test_calibration_lowers_the_loss_on_other_tokens(kind):
    model, ids = random_model(kind), random_ids(16, 32, seed=1)
    for block in model.blocks:  # the stream favours some directions, as a trained one does
        block.attn_norm.weight.data[3:] /= 10
    fitted = with_cache_bits(model, 3, calibrate(model, random_ids(16, 33)).fit)
    assert divergence(model, fitted, ids) < 0.8 * divergence(model, with_cache_bits(model, 3), ids)


def test_short_windows_calibrate_for_the_whole_context():
    model, ids = with_key_bias([12, 28], context=4096), random_ids(8, 32, seed=1)
    fitted = with_cache_bits(model, 4, calibrate(model, random_ids(16, 33)).fit)
    late = divergence(model, fitted, ids, 3000)  # RoPE has turned the bias half way round
    assert late < 2 * divergence(model, with_cache_bits(model, 4, {}), ids, 3000)


def test_a_format_can_be_changed_and_dropped():
    model, ids = random_model(), random_ids(2, 20)
    before = model(ids)
    calibration = calibrate(model, ids).fit
    changed = with_cache_bits(with_cache_bits(model, 2, calibration), 5)
    assert torch.equal(changed(ids), with_cache_bits(model, 5, calibration)(ids))
    dropped = with_cache_bits(changed, 16)
    assert dropped.config == model.config and torch.equal(dropped(ids), before)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.parametrize("kind", ["gqa", "mla", "shared"])
def test_heads_sees_the_rounded_keys(kind, monkeypatch):
    model, ids, used = with_cache_bits(random_model(kind), 2), random_ids(1, 9), []
    attention = F.scaled_dot_product_attention

    def spy(q, k, v, mask, **options):
        used.append(attention(q, k, torch.eye(9).expand(1, k.size(1), 9, 9), mask, **options))
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(attention_patterns(model, ids), torch.cat(used, 1))


@pytest.mark.parametrize("habit", ["extends", "ignores", "pokes"])
def test_a_kind_of_your_own_works_if_it_attends_over_what_extend_returns(habit, monkeypatch):
    class Mine(GroupedAttention):
        kind = "mine"

        def mix(self, x, span, state):
            q, k, v = self.project(x, span.rotation)
            if state is not None:
                seen = state.tensors if habit == "pokes" else state.extend(span, k, v)
                k, v = (k, v) if habit == "ignores" and span.start == 0 else seen
            return attend(q, k, v, span.mask, self.scale)

    monkeypatch.setitem(ATTENTION, "mine", Mine)
    if habit == "extends":
        mine, stock = (with_cache_bits(random_model(kind), 4) for kind in ("mine", "gqa"))
        assert torch.equal(mine(random_ids(1, 9)), stock(random_ids(1, 9)))
    else:
        with pytest.raises(ModelError, match="does not attend over"):
            with_cache_bits(random_model("mine"), 4)


def test_a_kind_with_its_own_state_is_declined_unless_that_is_fixed():
    with pytest.raises(ModelError, match="its own new_state"):
        with_cache_bits(random_model("example"), 4)
    model, ids = random_model("recurrent"), random_ids(1, 9)
    assert torch.equal(with_cache_bits(model, 4)(ids), model(ids))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Folders `plain` and `packed`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("headlab.tools.speed.machine_limits", lambda _: {})
    models = {"plain": random_model(head_dim=32)}
    models["packed"] = with_cache_bits(models["plain"], (8, 3))
    for name, model in models.items():
        checkpoint.save(f"{name}/last.ckpt", model, Tokenizer.for_bytes())
    return models


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("packed", "packed"),
        ("plain --cache-bits 8,3", "packed"),
        ("packed --cache-bits 16", "plain"),
    ],
)
def test_commands_follow_the_flag_or_the_saved_format(
    saved, arguments, name, tmp_path, monkeypatch, capsys
):
    def run(command, more):
        return json.loads(run_main(command, monkeypatch, capsys, *common, *more.split()))

    common, per_token = f"--json --ckpt {arguments}".split(), {"packed": 192, "plain": 1024}[name]
    ids = list(write_text(tmp_path / "a.txt", 30).read_bytes())
    loss = run(evaluate, "--text a.txt --device cpu")["loss"]
    assert loss == pytest.approx(mean_loss(saved[name], ids, 32), abs=1e-6)
    timed = run(bench, "--context 5 --new-tokens 4 --repeats 1 --dtype fp32")
    run_script("sample.py", *common, "--prompt=abc", "--max-new-tokens=7", "--dtype=fp32")
    sampled = json.loads(capsys.readouterr().out)
    assert timed["kv_cache_bytes"] == sampled["kv_cache_bytes"] == 10 * per_token


@pytest.mark.parametrize("bits", ["7", "4,16", "four", ""])
def test_the_flag_names_what_it_takes(bits, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_main(bench, monkeypatch, capsys, "--cache-bits", bits)
    assert "2, 3, 4, 5, 6 or 8" in capsys.readouterr().err


def test_export_keeps_the_weights_and_names_llama_cpps_flags(saved, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["headlab", "--ckpt=packed", "--out=first.gguf"])
    export.main()
    assert "GGUF cannot hold the quantised cache" in capsys.readouterr().err
    run_main(export, monkeypatch, capsys, "--ckpt=packed", "--out=hf", "--cache-bits=16")
    torch.testing.assert_close(checkpoint.load("hf")[0].state_dict(), saved["plain"].state_dict())
    shown = run_main(export, monkeypatch, capsys, "--ckpt=packed", "--out=m.gguf")
    assert "-m m.gguf" in shown
    assert shown.endswith("--cache-type-k q8_0 --cache-type-v q4_0 --flash-attn on\n")


def test_training_keeps_the_format(saved, tmp_path, capsys):
    text = f"data.path={write_text(tmp_path / 'a.txt')}"
    train(
        text, "init=packed", "train.steps=3", "train.batch_size=2", "wandb.mode=disabled", "out=b"
    )
    assert "allocates" not in capsys.readouterr().err
    model = checkpoint.load("b")[0]
    assert model.config.cache_bits == ((8, 3),)
    assert summary(tmp_path / "b")["kv_cache_bytes"] == 32 * 192
    keys = (m.blocks[0].attn.qkv.weight[256:320] for m in (model, saved["packed"]))
    assert not torch.equal(*keys)
