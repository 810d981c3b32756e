import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from headlab import checkpoint
from headlab.model import Generation, Sampling
from tests.helpers import KINDS, random_ids, random_model
from tests.training.support import SMALL, column, summary, train, write_text

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_decodes_the_cpus_tokens(kind, compiled):
    torch.compiler.reset()
    torch.set_float32_matmul_precision("highest")
    model, prompts, greedy = random_model(kind), [[1, 2, 3], [4] * 9], Sampling(temperature=0)
    expected = list(Generation(model, prompts, 40, greedy))
    assert list(Generation(model.cuda(), prompts, 40, greedy, compiled=compiled)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_trains_on_the_flash_kernel(kind):
    model, ids = random_model(kind).cuda(), random_ids(2, 32).cuda()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.autocast("cuda", torch.bfloat16):
        loss = model(ids, targets=ids)[0]
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    "settings",
    [
        "trainer.precision=auto",
        "trainer.precision=16-mixed",
        "compile=true train.activation_checkpointing=true",
        "trainer.devices=2",
        "trainer.devices=2 trainer.strategy=fsdp",
    ],
)
def test_a_resumed_gpu_run_ends_near_the_cpus(tmp_path, settings):
    if "devices=2" in settings and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    common = [*SMALL, f"data.path={write_text(tmp_path / 'text.txt')}"]
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    train(*common, f"out={cpu}")
    train(
        *common, "trainer.accelerator=cuda", *settings.split(), "train.stop_after=7", f"out={gpu}"
    )
    train(f"resume={gpu}")
    assert summary(gpu)["val_loss"] == pytest.approx(summary(cpu)["val_loss"], abs=0.1)
    assert column(gpu, "gpu/peak_memory_gib")[-1][1] > 0
    assert checkpoint.load(gpu)[0].head_weight.is_cpu
