# @package _global_
# Head count and head size varied apart. 2 × 32 and 8 × 8 have the same parameters.
defaults:
  - override /attn: mha
study: head_dim
train: {steps: 350, eval_every: 175}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {seed: "0,1,2", heads: "2,8", head_dim: "8,32"}
