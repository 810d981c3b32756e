"""Models that transformers has no class for, run there through `import headlab.hf`."""

import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import headlab.hf
from headlab import checkpoint
from headlab.commands import evaluate, plan
from headlab.completion import Completions
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import Sampling
from headlab.stored import FORMAT_VERSION
from headlab.tools.compress.bits import with_cache_bits
from headlab.tools.export.huggingface import export_huggingface
from tests.helpers import random_ids, random_model, run_main
from tests.training.support import train, write_text

from .support import assert_same_logits, edit_json

BYTES = Tokenizer.for_bytes()
PROMPTS = ["A prompt of some length", "Hi", "Between the two"]
MODELS = {
    "hybrid": lambda: random_model("delta-negative+mla-c12-r4"),
    "sinks": lambda: random_model("conv-sink", tie_embeddings=True, vocab_size=320),
    "pruned": lambda: random_model(groups=((4, 1), ())),
    "latent": lambda: random_model("lowrank", block="gpt2"),
    "quantised": lambda: with_cache_bits(random_model(), (8, 4), recent=4),
    "plugin": lambda: random_model("recurrent+example-window5"),
}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    model, folder = MODELS[request.param](), tmp_path_factory.mktemp(request.param)
    export_huggingface(model, BYTES, folder)
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(theirs) is headlab.hf.HeadlabForCausalLM and not any(report.values())
    return model, theirs, folder


one_model = pytest.mark.parametrize("exported", ["hybrid"], indirect=True)


def padded(folder, side="left"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")


def test_a_padded_batch_gets_the_greedy_tokens_of_sample_past_the_context(exported):
    model, theirs, folder = exported
    made = theirs.generate(**padded(folder), max_new_tokens=20, eos_token_id=None)[:, -20:]
    for prompt, row in zip(PROMPTS, made.tolist(), strict=True):
        alone = Completions(model, BYTES, [prompt], 20, Sampling(0), stop_at_eot=False)
        list(alone)
        assert row == alone.rows[0].token_ids


def test_generate_reads_each_token_once(exported):
    _, theirs, _ = exported
    read = []
    with theirs.model.embed.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        cached = theirs.generate(random_ids(1, 6), max_new_tokens=5, eos_token_id=None)
    assert read == [6, 1, 1, 1, 1]
    plain = theirs.generate(random_ids(1, 6), max_new_tokens=5, eos_token_id=None, use_cache=False)
    assert torch.equal(cached, plain)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_neither_logits_nor_loss(exported, side):
    model, theirs, folder = exported
    batch = padded(folder, side)
    real = batch.attention_mask.bool()
    predicted = real & F.pad(real, (1, -1))
    out = theirs(**batch, labels=batch.input_ids.where(predicted, -100))
    losses = []
    for prompt, logits, keep in zip(PROMPTS, out.logits, real, strict=True):
        ids = torch.tensor(BYTES.encode(prompt))
        alone = model(ids[None])[0]
        torch.testing.assert_close(logits[keep], alone, atol=1e-4, rtol=0)
        losses.append(F.cross_entropy(alone[:-1], ids[1:], reduction="none"))
    torch.testing.assert_close(out.loss, torch.cat(losses).mean())
    assert torch.autograd.grad(out.loss, theirs.get_input_embeddings().weight)[0].any()


def test_it_comes_back_whole_and_holds_no_code(exported, tmp_path):
    model, theirs, folder = exported
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    theirs.save_pretrained(tmp_path / "saved")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    back, tokenizer = checkpoint.load(tmp_path / "saved")
    assert back.config == model.config
    export_huggingface(back, tokenizer, tmp_path / "again")
    for name in "config.json", "model.safetensors":
        assert (tmp_path / "again" / name).read_bytes() == (folder / name).read_bytes()


def test_bf16_is_that_of_sample(exported, tmp_path):
    model, _, folder = exported
    export_huggingface(model, BYTES, tmp_path, "bf16")
    ours = checkpoint.load(folder)[0].bfloat16()
    for source, dtype in (tmp_path, "auto"), (folder, torch.bfloat16):
        theirs = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        assert_same_logits(ours, theirs, random_ids(1, 8), 0)
    assert theirs.generate(random_ids(1, 4), max_new_tokens=2, eos_token_id=None).shape == (1, 6)


@one_model
def test_beam_search_scores_its_beams_as_the_model_does(exported):
    model, theirs, folder = exported
    asked = {"num_beams": 3, "max_new_tokens": 4, "length_penalty": 0, "eos_token_id": None}
    out = theirs.generate(
        **padded(folder), **asked, return_dict_in_generate=True, output_scores=True
    )
    for prompt, row, score in zip(PROMPTS, out.sequences, out.sequences_scores, strict=True):
        ids = row[-len(prompt) - 4 :]
        loss = F.cross_entropy(model(ids[None, :-1])[0, -4:], ids[-4:], reduction="sum")
        assert score.item() == pytest.approx(-loss.item(), abs=1e-4)


@one_model
def test_a_prompt_in_chunks_gives_the_same_tokens(exported):
    whole, chunks = (
        exported[1].generate(random_ids(2, 10), max_new_tokens=4, prefill_chunk_size=size)
        for size in (None, 4)
    )
    assert torch.equal(whole, chunks)


@one_model
def test_generate_ends_at_a_stop_string(exported):
    _, theirs, folder = exported
    asked = {"max_new_tokens": 9, "sequence_bias": [[[ord("!")], 1e4]], "stop_strings": "!!"}
    made = theirs.generate(
        random_ids(1, 4), **asked, tokenizer=AutoTokenizer.from_pretrained(folder)
    )
    assert made[0, 4:].tolist() == list(b"!!")


@one_model
def test_what_it_would_ignore_is_refused(exported):
    theirs, ids = exported[1], random_ids(1, 4)
    asked = {"position_ids": ids, "output_attentions": True, "use_cache": True}
    for name, value in (asked | {"cache": DynamicCache()}).items():
        with pytest.raises(UserError, match=f"does not take {name}"):
            theirs(ids, **{name: value})


@one_model
def test_the_commands_take_it_as_they_take_its_checkpoint(exported, tmp_path, monkeypatch, capsys):
    model, _, folder = exported
    checkpoint.save(tmp_path / "last.ckpt", model, BYTES)
    text = write_text(tmp_path / "words.txt", words=100)

    def results(source):
        planned = json.loads(run_main(plan, monkeypatch, capsys, source, "--json"))
        asked = "--ckpt", source, "--text", text, "--json"
        loss = json.loads(run_main(evaluate, monkeypatch, capsys, *asked))["loss"]
        return planned | {"model": None, "loss": loss}

    assert results(folder) == results(tmp_path)


def test_an_export_by_a_later_headlab_is_refused(tmp_path):
    export_huggingface(random_model("gqa-sink"), BYTES, tmp_path)
    edit_json(tmp_path / "config.json", headlab={"format_version": FORMAT_VERSION + 1})
    for load in checkpoint.load, AutoModelForCausalLM.from_pretrained:
        with pytest.raises(UserError, match="Upgrade headlab"):
            load(tmp_path)


@one_model
@pytest.mark.slow
def test_a_run_starts_from_it(exported, tmp_path):
    model, _, folder = exported
    files = f"data.path={write_text(tmp_path / 'words.txt', words=600)}", f"out={tmp_path / 'run'}"
    train(f"init={folder}", "train.steps=1", "train.batch_size=2", *files)
    assert checkpoint.load(tmp_path / "run")[0].config == model.config
