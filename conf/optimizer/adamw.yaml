kind: adamw
base_lr: 0.003  # at width 128; train.lr defaults to this × √(128 / width)
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
