"""Train a model, a sweep or a study. conf/config.yaml lists the settings.

python train.py attn=gqa heads=8
python train.py -m attn=mha,gqa,mqa heads=8
python train.py study=kv
"""

import hydra
from omegaconf import DictConfig

from headlab.commands import compare
from headlab.training.launch import current_job, launch


@hydra.main(config_path="pkg://headlab.conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    from headlab.training.ranks import run  # loads torch, which --help does not need

    with current_job(config) as job:
        run(job)  # each device's process goes on in headlab/training/fit.py


if __name__ == "__main__":
    launch(main, after_study=compare.main)
