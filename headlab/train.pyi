from train import *  # noqa: F403
