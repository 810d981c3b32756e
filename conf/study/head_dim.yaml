# @package _global_
# Head count and head size varied apart. 2 × 32 and 8 × 8 have the same parameters.
defaults:
  - override /attn: mha
study: head_dim
max_seeds: 8
train: {steps: 300, eval_every: 50, eval_tokens: 16384, save_every: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {heads: "2,8", head_dim: "8,32"}
