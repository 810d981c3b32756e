"""Compiling the C step."""

import platform
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

from headlab import native
from headlab.model import CACHE_BITS, Generation, Sampling
from headlab.native import build
from tests.helpers import KINDS, needs_gcc, python, random_ids, random_model
from tests.native import test_formats as formats
from tests.native.test_step import EVERY_KIND, assert_exact, decode

pytestmark = needs_gcc
needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere it is the default")


@pytest.fixture
def short_source(tmp_path, monkeypatch):
    """The whole step takes seconds to compile."""
    (tmp_path / "decode.c").write_text(f'#include "{build.FOLDER / "vectors.h"}"\n')
    monkeypatch.setattr(build, "FOLDER", tmp_path)


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "no-such-compiler is not installed"),
        ("gcc --no-such-flag", "--no-such-flag"),
        ("gcc -Wl,--no-such-flag", "gcc failed"),
        ("gcc -fassociative-math -fno-signed-zeros", "fast math"),
        ("gcc '", "quotation"),
        (" ", "switches the C step off"),
    ],
)
def test_a_compiler_that_fails_leaves_pytorch_to_decode(
    compiler, reason, monkeypatch, short_source
):
    monkeypatch.setenv("HEADLAB_CC", compiler)
    model, greedy = random_model(), Sampling(0)
    assert reason in native.why_not(model, 1)
    tokens = list(Generation(model, [[1]], 5, greedy, make_step=native.make_step))
    assert tokens == list(Generation(model, [[1]], 5, greedy))


def test_the_library_is_built_once_and_again_if_damaged(tmp_path, monkeypatch, short_source):
    monkeypatch.setenv("HEADLAB_CACHE", str(tmp_path))
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: Path(path).read_bytes())
    load = build.library.__wrapped__
    intact = load("gcc")
    (file,) = tmp_path.rglob("decode.so")
    made = file.stat().st_mtime_ns
    assert load("gcc") == intact and file.stat().st_mtime_ns == made
    flipped = intact[:5000] + bytes([intact[5000] ^ 1]) + intact[5001:]
    for damaged in flipped, intact[:4096] + bytes(4096) + intact[8192:], intact[:100]:
        assert damaged != intact and file.write_bytes(damaged)
        assert load("gcc") == intact
    monkeypatch.setenv("HEADLAB_CACHE", str(file))  # no folder can be made there
    assert "Cannot write the cache" in load("gcc")
    monkeypatch.setenv("HEADLAB_CACHE", "~no-such-user/cache")
    assert "Cannot find the cache" in load("gcc")


def assert_every_format(monkeypatch):
    for bits in CACHE_BITS:
        formats.assert_reads_and_writes(formats.quantised(random_model(head_dim=70), bits), [1, 9])
    for dtype in formats.HALVES:
        formats.test_a_16_bit_copy_is_read_where_it_loses_nothing("mla", dtype)
        formats.test_a_16_bit_cache_is_rounded_as_by_pytorch(dtype)
    formats.test_8_bit_weights("gqa", monkeypatch)


@needs_x86
def test_vectors_of_four_lanes(monkeypatch):
    monkeypatch.setenv("HEADLAB_CC", "gcc -O0 -mno-avx")
    for kind in *KINDS, "delta":
        assert_exact(random_model(kind, head_dim=38, context=200), [3, 195])
    assert_every_format(monkeypatch)


@needs_clang
def test_clang_needs_no_openmp_and_works_on_several_threads(monkeypatch):
    """As on a Mac, whose vectors have four lanes."""
    compiler = "clang -mno-avx2" if platform.machine() == "x86_64" else "clang"
    monkeypatch.setenv("HEADLAB_CC", compiler)
    model, ids, starts = random_model(context=300), random_ids(7, 300), range(0, 280, 40)
    alone = decode(model, ids, starts, 4)
    binary = Path(build.library(compiler)._name).read_bytes()
    assert b"pthread_create" in binary and b"__kmpc" not in binary and b"GOMP" not in binary

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # only the C step asks
    assert torch.equal(decode(model, ids, starts, 4), alone)
    for kind in EVERY_KIND:
        assert_exact(random_model(kind, context=200), [3, 195])
    assert_every_format(monkeypatch)

    # The caller is one of the three threads, so the process must take more time than it does.
    wide = random_model(width=512, mlp_width=2048)
    step = native.make_step(wide, wide.new_cache(16))
    process, caller = time.process_time(), time.thread_time()
    for _ in range(20):
        step(random_ids(16, 1))
    assert time.process_time() - process > 1.1 * (time.thread_time() - caller)


@pytest.mark.slow
def test_the_sanitizers_find_nothing():
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "OMP_NUM_THREADS": "2"}
    env["HEADLAB_CC"] = "gcc -O1 -Wall -Wextra -Werror -fsanitize=address,undefined"
    env["UBSAN_OPTIONS"] = "halt_on_error=1"
    env["OMP_WAIT_POLICY"] = "passive"  # other tests want the cores
    program = """
import tests.conftest
from tests.native.test_step import *
from tests.native.test_formats import *
from tests.native.test_training import test_values_and_gradients_of_any_shape
test_any_shape()
test_any_shape_with_a_packed_cache()
test_low_rank_layers_among_others_with_frequencies_of_their_own()
test_windows_of_several_chunks_and_the_fields_of_imported_models()
test_logits_across_the_chunks_of_a_long_cache("shared-window-norm-gate", "llama")
for kind, groups in ("gqa", ((1, 4), (), (2,))), ("mla", ((), (3,), (8,))):
    test_logits_across_the_chunks_of_a_long_cache(kind, "llama")
    test_pruned_models(kind, groups, "gpt2")
for kind in "shared-window-norm-gate", "mla", "lowrank", EVERY_KIND[-1]:
    test_short_prompts_are_prefilled_into_their_own_rows(kind)
    test_bits_by_layer_and_by_part(kind, "llama")
test_exact_tokens_beside_packed_ones("conv-sink", 10)
for bits in STORED_BITS:  # the last row of the cache is read too
    for head_dim in 8, 32:
        assert_reads_and_writes(quantised(random_model(head_dim=head_dim), bits), [1, 5])
for dtype in HALVES:
    test_a_16_bit_copy_is_read_where_it_loses_nothing("mla", dtype)
    test_a_16_bit_model_and_its_cache("gqa", dtype)
test_pruned_models_with_a_packed_cache()
test_values_and_gradients_of_any_shape()
test_zeros_are_packed_and_a_nan_is_not_hidden()
test_8_bit_weights("lowrank", pytest.MonkeyPatch())
print("clean")
"""
    assert python("-c", program, env=env).stdout == "clean\n"
