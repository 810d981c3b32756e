# @package _global_
# How few KV heads will do? The four kinds of attention at equal parameters.
defaults:
  - override /model: micro
study: kv
max_seeds: 12
match: params
train: {steps: 300, eval_every: 50, eval_tokens: 16384, save_every: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {attn: "mha,gqa,mqa,mla"}
