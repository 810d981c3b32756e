"""From a command line to running jobs: Hydra, sweeps, ranks and clusters."""
