# @package _global_
# The Transformer paper's recipe, with its warm-up scaled to the run. Reported losses are unsmoothed.
defaults:
  - override /optimizer: adamw
model: {dropout: 0.1}
optimizer: {betas: [0.9, 0.98], eps: 1e-9, weight_decay: 0.0}
train: {schedule: inverse_sqrt, label_smoothing: 0.1}
