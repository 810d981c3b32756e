# Muon for the blocks' matrices; AdamW for embeddings, norms and biases.
kind: muon
momentum: 0.8
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: 0.1
