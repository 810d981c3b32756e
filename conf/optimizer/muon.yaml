# Muon for the blocks' matrices; AdamW for embeddings, norms and biases.
kind: muon
base_lr: 0.01  # at width 128; train.lr defaults to this × √(128 / width)
momentum: 0.9
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
