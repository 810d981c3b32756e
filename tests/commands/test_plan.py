import contextlib
import json

import pytest
import torch
from hypothesis import given, settings, strategies as st

from headlab import checkpoint
from headlab.commands.plan import main
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import ModelError, count_parameters, forward_flops, skeleton
from headlab.pretrained.configs import import_config, language_model
from headlab.tools.compress.bits import with_cache_bits
from headlab.tools.plan.configs import from_config
from tests.helpers import ALL_KINDS, KINDS, random_model, small_config
from tests.pretrained.support import layout_model
from tests.training.support import SMALL as TINY_RUN, summary, train, write_text


def llama(layers, heads, width, inner, **more):
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width}
    return {"model_type": "llama", "intermediate_size": inner, "vocab_size": 32000} | shape | more


GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}
SMALL = llama(4, 8, 64, 128)
FALCON = {"model_type": "falcon", "multi_query": True, "num_kv_heads": 71}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
PUBLISHED = {
    "GPT-2": (GPT2, 36_864),
    "Llama-1-65B": (llama(80, 64, 8192, 22016), 2_621_440),
    "Llama-2-70B": (llama(80, 64, 8192, 28672, num_key_value_heads=8), 327_680),
    "Mistral-7B": (
        llama(
            32, 32, 4096, 14336, model_type="mistral", num_key_value_heads=8, sliding_window=4096
        ),
        131_072,
    ),
    "Falcon-7B": (llama(32, 71, 4544, None, **FALCON), 8_192),
    "Gemma-7B": (llama(28, 16, 3072, 24576, model_type="gemma", head_dim=256), 458_752),
    "DeepSeek-V2": (
        llama(60, 128, 5120, 12288, model_type="deepseek_v2", num_key_value_heads=128, **MLA),
        69_120,
    ),
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(model, *flags):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path / "config.json"
        main([*map(str, filter(None, [model, *flags])), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_bytes_per_token(plan, name):
    config, expected = PUBLISHED[name]
    assert plan(config, "--dtype", "fp16")["kv_bytes_per_token"] == expected
    assert plan({"text_config": config}, "--dtype", "fp32")["kv_bytes_per_token"] == 2 * expected


@pytest.mark.slow
def test_the_cache_grows_with_the_context_until_a_window_caps_it(plan):
    assert plan(PUBLISHED["Llama-1-65B"][0], "--context", 128_000)["kv_bytes"] == 335_544_320_000
    mistral = plan(PUBLISHED["Mistral-7B"][0], "--context", 32768, "--batch", 3, "--memory", "24GB")
    assert (mistral["kv_bytes"], mistral["max_context"]) == (3 * 4096 * 131_072, None)
    assert mistral["params"] == 7_241_732_096


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", [*ALL_KINDS, "pruned"])
def test_a_checkpoints_plan_is_what_the_model_allocates(plan, tmp_path, kind, block):
    pruned = {"groups": ((3, 1), ())} if kind == "pruned" else {}
    model = random_model("gqa" if pruned else kind, block=block, **pruned)
    checkpoint.save(tmp_path / "run/last.ckpt", model, Tokenizer.for_bytes())
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        found = plan(tmp_path / "run", "--context", 20, "--batch", 3, "--dtype", name)
        assert found["kv_bytes"] == model.to(dtype).new_cache(3, 20).nbytes
        assert found["weight_bytes"] == sum(p.nbytes for p in model.parameters())
        assert found["flops_per_token"] * 20 == forward_flops(model.config, 20)
        assert found["verified"] is True


@pytest.mark.parametrize(("kind", "tokens"), [("example", 32 + 32), ("alternate", 5 + 100)])
def test_a_window_saves_against_the_kinds_without_one(plan, tmp_path, kind, tokens):
    checkpoint.save(tmp_path / "last.ckpt", random_model(kind), Tokenizer.for_bytes())
    found = plan(tmp_path, "--context", 100)
    per_layer = 2 * 2 * 8 * 2  # K and V, KV heads, head size, bytes
    assert found["kv_bytes"] == tokens * per_layer
    assert found["kinds"]["gqa"]["kv_bytes"] == 2 * 100 * per_layer
    assert "keep only the last" in found["notes"][0]


@pytest.mark.parametrize(
    ("kind", "options", "name", "note"),
    [
        ("grouped", {"window": 5}, "gqa", "4 of 4 layers keep only the last 5"),
        ("grouped", {"window": 5, "full_every": 2}, "gqa", "2 of 4 layers keep only"),
        ("grouped", {"share": 2}, "gqa+shared", "2 of 4 layers read an earlier"),
        ("delta", {}, "delta", "4 of 4 layers are linear"),
        ("delta", {"full_every": 4, "value_heads": 3}, "delta+gqa", "3 of 4 layers are linear"),
    ],
)
def test_each_built_in_layout(plan, tmp_path, kind, options, name, note):
    model = layout_model(kind, options)
    checkpoint.save(tmp_path / "last.ckpt", model, Tokenizer.for_bytes())
    for flag, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        found = plan(tmp_path, "--context", 20, "--batch", 3, "--dtype", flag)
        assert found["kv_bytes"] == model.to(dtype).new_cache(3, 20).nbytes
    assert found["kind"] == name and note in found["notes"][0]
    if name != "gqa":
        plain = layout_model("grouped", {}).bfloat16()
        assert found["kinds"]["gqa"]["kv_bytes"] == plain.new_cache(3, 20).nbytes


def test_a_qwen3_5_config_costs_what_its_import_does(plan):
    text = llama(8, 8, 1024, 3584, model_type="qwen3_5_text", num_key_value_heads=2)
    text |= {"linear_num_value_heads": 16, "mamba_ssm_dtype": "float32", "attn_output_gate": True}
    imported = import_config(language_model(text))
    layers = skeleton(imported).attentions
    for config in (text, {"model_type": "qwen3_5", "text_config": text}):
        found = plan(config, "--context", 1000)
        assert found["state_bytes_per_row"] == sum(a.cost().nbytes(0, 2) for a in layers) > 0
        assert found["kv_bytes"] == sum(a.cost().nbytes(1000, 2) for a in layers)
        assert found["params"] == count_parameters(imported)
        assert found["flops_per_token"] * 1000 == forward_flops(imported, 1000)
        assert found["verified"] is True
    with pytest.raises(UserError, match="cannot run its shape"):
        plan(text | {"linear_num_key_heads": 5})


@pytest.mark.parametrize("kind", ["recurrent", "example", "alternate", "mla", "delta+gqa-share2"])
def test_flags_resize_a_run_and_keep_its_own_attention(plan, tmp_path, kind):
    checkpoint.save(tmp_path / "last.ckpt", random_model(kind), Tokenizer.for_bytes())
    found = plan(tmp_path, "--layers", 6, "--heads", 4, "--context", 20, "--dtype", "fp32")
    pattern = small_config(kind).pattern
    model = random_model(kind, layers=6, heads=4, pattern=pattern)
    assert found["kv_bytes"] == model.new_cache(1, 20).nbytes
    assert found["params"] == count_parameters(model.config)
    assert found["flops_per_token"] * 20 == forward_flops(model.config, 20)


LAYOUTS = [
    "3xdelta+mla",
    "gqa-window5+mqa",
    "gqa-window5-full_every3-share2",
    "2xrecurrent+example",
]
LAYOUTS += ["gqa-conv4-sink+gqa-nope", "mla-window6-full_every2-share2-conv3-gate-qk_norm-sink"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_by_name_has_the_cache_and_weights_of_its_model(plan, name):
    model = random_model(name, layers=6, width=64, mlp_width=128, vocab_size=32000)
    for source in [llama(6, 8, 64, 128)], [None, "--layers", 6, "--heads", 8, "--width", 64]:
        found = plan(*source, "--layout", name, "--context", 20, "--batch", 3)
        assert found["kv_bytes"] == model.bfloat16().new_cache(3, 20).nbytes
        assert source[0] is None or found["params"] == count_parameters(model.config)


def test_a_window_given_by_a_flag(plan):
    flags = ["--layers", 4, "--heads", 8, "--kv-heads", 2, "--head-dim", 8, "--window", 5]
    model = layout_model("grouped", {"window": 5})
    for context in (3, 20):
        found = plan(None, *flags, "--context", context, "--dtype", "fp32", "--memory", "1MB")
        assert (found["kv_bytes"], found["max_context"]) == (
            model.new_cache(1, context).nbytes,
            None,
        )


@pytest.mark.parametrize("layout", ["delta", "3xdelta+gqa", "example"])
def test_that_window_reaches_every_layer_of_the_other_rows(plan, layout):
    flags = "--layers", 4, "--width", 64, "--heads", 8, "--window", 5
    assert plan(None, *flags, "--layout", layout)["kinds"]["mha"]["kv_bytes"] == 4 * 5 * 2 * 64 * 2


@pytest.mark.parametrize(
    ("layout", "unused"),
    [("mqa", True), ("mla", True), ("gqa-kv2", True), ("gqa", False), ("mqa+gqa", False)],
)
def test_kv_heads_that_a_layout_does_not_use_are_noted(plan, layout, unused):
    flags = "--layers", 4, "--width", 64, "--heads", 8, "--kv-heads", 4
    notes = plan(None, *flags, "--layout", layout)["notes"]
    assert (f"--kv-heads is ignored: no layer of {layout} has" in notes[-1]) == unused


def test_a_fixed_state_is_counted_and_shown(plan, tmp_path, capsys):
    model = random_model("recurrent")
    checkpoint.save(tmp_path / "last.ckpt", model, Tokenizer.for_bytes())
    found = plan(tmp_path, "--memory", "1MB", "--dtype", "fp32")
    state = model.new_cache(1).nbytes
    assert (found["kv_bytes_per_token"], found["state_bytes_per_row"]) == (0, state)
    assert found["max_batch"] == (10**6 - found["weight_bytes"]) // state
    assert found["max_context"] is None
    assert plan(tmp_path, "--memory", "1MB", "--batch", 1000)["max_context"] == 0
    main([str(tmp_path)])
    printed = capsys.readouterr().out
    assert "fixed state of 2 KiB" in printed and "| State/row" in printed


def test_a_layer_with_no_heads_left_is_not_counted(plan, tmp_path):
    model = random_model("mqa", layers=3, groups=((1,), (), (2,)))
    checkpoint.save(tmp_path / "last.ckpt", model, Tokenizer.for_bytes())
    found = plan(tmp_path)
    assert (found["layers"], found["heads"]) == (2, "1 to 2 × 8, 1 KV")
    assert "gqa" not in found["kinds"]


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("source", ["mha", "recurrent", "alternate", "flags"])
def test_the_other_kinds_are_what_those_models_allocate(plan, tmp_path, source, block):
    given = ["--layers", 2, "--heads", 8, "--head-dim", 8]
    if source != "flags":
        given = [tmp_path / "last.ckpt"]
        checkpoint.save(*given, random_model(source, block=block), Tokenizer.for_bytes())
    found = plan(*given, "--context", 32, "--dtype", "fp32")["kinds"]
    for kind in KINDS:
        model = random_model(f"{kind}-h8", block=block)  # with MLA's default sizes
        assert found[kind]["kv_bytes"] == model.new_cache(1).nbytes
        if source != "flags":
            assert found[kind]["params"] == count_parameters(model.config)
            assert found[kind]["flops_per_token"] * 32 == forward_flops(model.config, 32)


@pytest.mark.slow
def test_the_mla_row_is_the_mla_that_training_builds(plan, tmp_path, capsys):
    shape = ["attn=mla", "heads=12", "head_dim=64", "model.layers=1", "train.steps=1"]
    text = write_text(tmp_path / "words.txt", words=300)
    train(*TINY_RUN, *shape, f"data.path={text}", f"out={tmp_path / 'run'}")
    capsys.readouterr()
    planned = plan(GPT2 | {"n_layer": 1})["kinds"]["mla"]["kv_bytes_per_token"] // 2
    assert planned == summary(tmp_path / "run")["kv_elements_per_token"] == 384


def test_a_huge_or_deep_file_is_refused(plan, tmp_path):
    for text in ('{"a":' * 100_000 + "1" + "}" * 100_000, '{"a": "' + "x" * 2**25 + '"}'):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(UserError, match=r"limit of|recursion depth"):
            plan(tmp_path)


def test_no_weights_are_read_from_a_checkpoint(plan, tmp_path):
    model = random_model(vocab_size=100_000)
    checkpoint.save(tmp_path / "last.ckpt", model, Tokenizer.for_bytes())
    with torch.profiler.profile(profile_memory=True) as profile:
        plan(tmp_path)
    assert max(event.cpu_memory_usage for event in profile.events()) < model.embed.weight.nbytes


@pytest.mark.parametrize(("memory", "total"), [("24GB", 24 * 10**9), ("22.5 gib", 45 * 2**29)])
def test_the_largest_batch_and_context_fit_and_one_more_does_not(plan, memory, total):
    config = llama(2, 32, 4096, 143360, num_key_value_heads=8, sliding_window=512)
    config["layer_types"] = ["sliding_attention", "full_attention"]
    found = plan(config, "--memory", memory, "--context", 8192, "--batch", 4)

    def used(context, batch):
        other = plan(config, "--context", context, "--batch", batch)
        return other["kv_bytes"] + other["weight_bytes"]

    assert used(8192, found["max_batch"]) <= total < used(8192, found["max_batch"] + 1)
    assert used(found["max_context"], 4) <= total < used(found["max_context"] + 1, 4)
    small = plan(config, "--memory", "1GB")
    assert (small["fits"], small["max_batch"], small["max_context"]) == (False, 0, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gla", "expand_k": 0.5},
        {"model_type": "retnet"},
        {"model_type": None},
        {"architectures": ["LinearLlama"], "auto_map": {"AutoModel": "mine.LinearLlama"}},
    ],
)
def test_a_family_whose_attention_is_unknown_gets_no_number(plan, changes):
    for config in SMALL | changes, {"model_type": "llava", "text_config": SMALL | changes}:
        with pytest.raises(UserError, match=r"attention of this model .* is not known.*--layout"):
            plan(config)


def test_a_file_without_a_vocabulary_gets_no_guess_at_parameters(plan, tmp_path, capsys):
    found = plan(GPT2 | {"n_layer": 2}, "--memory", "1MB")
    assert (found["kv_bytes_per_token"], found["params"]) == (6144, None)
    main([str(tmp_path)])
    printed = capsys.readouterr().out
    assert "not counted" in printed and "| Parameters" not in printed and "MHA (this)" in printed


@pytest.mark.parametrize(
    ("config", "verified"),
    [
        (SMALL, True),
        (SMALL | {"eos_token_id": [1, 2, 3, 4], "rope_scaling": {"long_factor": [1] * 9}}, True),
        (SMALL | {"sliding_window": None, "n_head": 8, "max_window_layers": 2}, True),  # no effect
        (SMALL | {"sliding_window": 16}, False),  # Llama's code has no window
        ({"model_type": "llava", "text_config": SMALL}, True),
        ({"model_type": "new", "text_config": SMALL}, False),
    ],
)
def test_what_may_differ_from_the_measured_cache_is_not_verified(plan, config, verified):
    found = plan(config)
    assert found["verified"] is verified
    assert any("not verified" in note for note in found["notes"]) is not verified


def test_a_shape_given_by_flags_is_verified(plan):
    assert plan(None, "--layers", 2, "--heads", 4, "--head-dim", 8)["verified"] is True


def test_sparse_attention_caches_every_latent_and_its_indexers_keys(plan, tmp_path, capsys):
    config = llama(2, 64, 6144, 64, model_type="glm_moe_dsa", index_head_dim=128, **MLA)
    config["layer_types"] = ["deepseek_sparse_attention"] * 2
    found = plan(config, "--context", 1024, "--memory", "24GB")
    assert (found["kv_bytes_per_token"], found["indexer_bytes"]) == (2 * 576 * 2, 2**19)
    free = 24 * 10**9 - (found["weight_bytes"] or 0)
    assert found["max_context"] == free // (2 * (576 + 128) * 2)
    main([str(tmp_path), "--context", "1024"])
    assert "Indexer: 512 KiB more" in capsys.readouterr().out


def test_a_multimodal_file_may_leave_out_the_sizes_of_its_llama(plan):
    found = plan({"model_type": "llava", "text_config": {"model_type": "llama"}})
    assert (found["kv_bytes_per_token"], found["params"]) == (524_288, 6_738_415_616)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("compress_ratios", [0, 4, 128, 4, 0]),
        ("block_configs", [{"attention": {"no_op": layer == 2}} for layer in range(4)]),
        ("linear_attn_config", {"full_attn_layers": [4], "kda_layers": [1, 2, 3]}),
        ("cross_attention_layers", [1]),
        ("never_seen", [1, 0, 1, 0]),
        ("kv_lora_rank", 512),
        ("kv_reuse_factor", 2),
        ("attention_window", 64),
        ("mamba_d_state", 16),
        ("num_loops", 2),
    ],
)
def test_a_key_that_changes_the_cache_and_is_not_read_is_refused(plan, key, value):
    config = SMALL | {key: value}
    for nested in (config, {"model_type": "mllama", "text_config": config}):
        with pytest.raises(UserError, match=f"sets '{key}"):
            plan(nested)


VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 2.5, float("nan"), 10**400, "", "LG", "1"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("01"), inner),
    max_leaves=5,
)
KEYS = [*SMALL, "num_key_value_heads", "head_dim", "sliding_window", "layer_types", "auto_map"]
KEYS += ["per_layer_config", "text_config", "rope_scaling", "max_position_embeddings", "self"]


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_value_gives_a_size_or_a_message(changes):
    with contextlib.suppress(UserError, ModelError):
        assert from_config(SMALL | changes).cache_bytes(1, 1) > 0


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (None, "", "give a MODEL"),
        (None, "--layers 2 --heads 8 --head-dim 4 --kv-heads 3", r"\[1, 2, 4, 8\]"),
        (None, "--layers 2 --heads 8 --head-dim 4 --latent-dim 3", "--rope-dim"),
        (None, "--layers 2 --heads 5000 --head-dim 4", "heads must be at most 4,096"),
        (None, f"--layers {10**9} --heads 2 --head-dim 4", "layers must be at most 4,096"),
        (GPT2, f"--context {10**400}", "--context .* must be at most"),
        (GPT2 | {"n_layer": 10**9}, "", "from 1 to 4,096"),
        (GPT2 | {"n_head": 10**12}, "", "from 1 to 4,096"),
        (SMALL | {"model_type": "nemotron_h", "hybrid_override_pattern": "*" * 10**4}, "", "4,096"),
        (GPT2, "--layout 3xdelta+mla --layers 2", "repeats every 4 layers"),
        (GPT2, "--layout gqa-wide", "unknown part"),
        ({"model_type": "llama"}, "", "no num_hidden_layers"),
        (GPT2, "--kv-heads 5", "does not divide"),
        (GPT2, "--cache-bits 7", "among"),
        (GPT2, "--cache-bits 8,4", "needs --cache-budget"),
        ({"model_type": "gpt2", "n_layer": 2}, "", "no num_attention_heads"),
        (GPT2 | {"n_layer": "twelve"}, "", "n_layer"),
        (SMALL | {"num_key_value_heads": 5}, "", "cannot run|does not divide"),
        (GPT2 | {"is_encoder_decoder": True}, "", "decoder-only"),
        (GPT2 | {"layer_types": ["new"] * 12}, "", "new"),
    ],
)
def test_mistakes_are_named(plan, model, flags, words):
    with pytest.raises((UserError, ModelError), match=words):
        plan(model, *flags.split())


@pytest.mark.parametrize("memory", ["24", "0GB", "GB", "24,5GB", "nanGB", "9" * 400 + "GB"])
def test_a_memory_that_is_unclear_is_refused(plan, capsys, memory):
    with pytest.raises(SystemExit):
        plan(GPT2, "--memory", memory)
    assert "such as 24GB" in capsys.readouterr().err


def test_a_missing_file_is_named(plan):
    with pytest.raises(FileNotFoundError, match=r"missing\.json"):
        plan("missing.json")


@pytest.mark.slow
def test_a_hub_id(plan):
    assert plan("openai-community/gpt2")["params"] == 124_439_808


@pytest.mark.parametrize("layout", ["delta", "3xdelta+gqa"])
def test_cache_bits_reach_every_layer_of_the_rows_beside_a_hybrid(plan, layout):
    flags = "--layers", 4, "--width", 256, "--heads", 8, "--cache-bits", 4
    mha = plan(None, *flags, "--layout", layout)["kinds"]["mha"]
    assert mha["kv_bytes_per_token"] == 4 * 2 * 8 * (32 // 2 + 2)  # 32 elements, and their scale


def test_saved_bits_are_kept_under_flags_or_the_notes_say_otherwise(plan, tmp_path, capsys):
    model = with_cache_bits(random_model(), [(4, 3), 8])
    checkpoint.save(saved := tmp_path / "bits.ckpt", model, Tokenizer.for_bytes())
    same = plan(saved, "--kv-heads", 2)
    assert same["kv_bytes_per_token"] == model.new_cache(1, 1).nbytes
    assert "quantised, with a 16-bit scale" in " ".join(same["notes"])
    assert "quantised" not in " ".join(plan(saved, "--cache-bits", 16)["notes"])
    assert plan(saved, "--layers", 4)["kv_bytes_per_token"] == 2 * same["kv_bytes_per_token"]
    main([str(saved), "--cache-budget", "4KB"])
    assert "those layouts are not quantised" in capsys.readouterr().out
