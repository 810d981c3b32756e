import os
import tempfile

from hypothesis import settings

# Set before any library reads them. Child processes inherit them.
_scratch = tempfile.TemporaryDirectory(prefix="headlab-tests-")
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]  # the developer's own login, project or sweep
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    **dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], _scratch.name),
    NETRC=os.devnull,  # where `wandb login` keeps the key
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HEADLAB_CACHE=_scratch.name,
    OMP_NUM_THREADS="1",  # the models are tiny, and the test workers share the cores
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The tests are written for a CPU, so they and their child processes see no card."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
