accelerator: auto  # cuda, else mps, else cpu
devices: auto  # on each node: every GPU, or one CPU process; torchrun and SLURM set it
num_nodes: auto
strategy: ddp  # or fsdp, which shards weights, gradients and optimizer state
precision: auto  # CUDA: bf16-mixed, or 16-mixed on older cards; elsewhere 32-true
