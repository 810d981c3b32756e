"""The choice of device on machines that are not this one."""

import os

import pytest
import torch

from headlab import devices
from headlab.errors import UserError
from headlab.inference import to_device
from headlab.training.gpus import peak_flops
from tests.helpers import fake_cards, random_model, small_config


def test_a_working_card_is_taken(monkeypatch):
    fake_cards(monkeypatch, 2)
    assert devices.choose_device() == torch.device("cuda")
    assert devices.choose_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(UserError, match=r"--device cuda:2 is not here.*cuda or cpu"):
        devices.choose_device("cuda:2")


def test_a_card_that_cannot_start_gives_one_line_and_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(devices, "cuda_cards", devices.cache(devices.cuda_cards.__wrapped__))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices.choose_device() == devices.choose_device() == torch.device("cpu")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("CUDA cannot start")
    with pytest.raises(UserError, match="Use --device cpu"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("capability", "cards"), [((7, 0), 0), ((7, 5), 1), ((8, 9), 1), ((11, 0), 0), ((13, 0), 1)]
)
def test_a_card_counts_if_torch_has_kernels_for_it(monkeypatch, capability, cards):
    built = ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]
    answers = {"device_count": 1, "init": None, "get_arch_list": built}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert devices.cuda_cards.__wrapped__() == cards


@pytest.mark.parametrize(
    ("width", "head_dim", "expected"), [(128, 64, "cpu"), (768, 48, "cpu"), (768, 64, "mps")]
)
def test_a_mac_takes_mps_only_where_it_suits(monkeypatch, width, head_dim, expected):
    fake_cards(monkeypatch, 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    config = small_config(width=width, head_dim=head_dim)
    assert devices.choose_device("auto", config).type == expected
    assert devices.choose_device("mps", config).type == "mps"


@pytest.mark.parametrize(
    ("major", "asked", "expected"),
    [(9, "auto", torch.bfloat16), (7, "auto", torch.float32), (7, "fp16", torch.float16)],
)
def test_the_dtype_follows_the_card(monkeypatch, major, asked, expected):
    fake_cards(monkeypatch, 1, major=major)
    model = random_model()
    monkeypatch.setattr(model, "to", lambda device, dtype: (device.type, dtype))
    assert to_device(model, "auto", asked) == ("cuda", expected)


def test_what_a_card_cannot_do_is_refused(monkeypatch):
    fake_cards(monkeypatch, 1, major=7, memory=2**16)
    with pytest.raises(UserError, match="no bf16"):
        to_device(random_model(), "cuda", "bf16")
    with pytest.raises(UserError, match="KiB, and the card has 64 KiB"):
        to_device(random_model())


def test_a_peak_is_given_for_known_cards_alone():
    expected = {
        "NVIDIA H100 80GB HBM3": 989e12,
        "NVIDIA H100 PCIe": 756e12,
        "NVIDIA A100-SXM4-80GB": 312e12,
        "Tesla T4": 65e12,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "NVIDIA RTX A1000": None,
    }
    assert {card: peak_flops(card) for card in expected} == expected


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_16_bits_on_mps_are_refused_where_attention_would_see_the_future(monkeypatch, dtype):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    model = random_model()
    monkeypatch.setattr(model, "to", lambda _, dtype: dtype)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.12.1"))
    with pytest.raises(UserError, match="use --dtype fp32"):
        to_device(model, "mps", dtype)
    assert to_device(model, "mps") == torch.float32
    assert to_device(model, "cpu", dtype) == devices.DTYPES[dtype]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    assert to_device(model, "mps", dtype) == devices.DTYPES[dtype]


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"memory.max": 2**20}, 2**20),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/job/step", {"job/memory.max": 2**21, "job/step/memory.max": "max"}, 2**21),
        ("0::/job", {"other/memory.max": 2**20}, None),
        ("5:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**22}, 2**22),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2**23}, 2**23),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
)
def test_the_memory_is_what_the_container_allows(tmp_path, monkeypatch, own, files, expected):
    for name, value in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "CGROUP_ROOT", str(tmp_path))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert devices.memory_bytes(torch.device("cpu")) == (expected or physical)
