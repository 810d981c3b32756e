from data import *  # noqa: F403
