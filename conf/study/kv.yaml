# @package _global_
# How few KV heads will do? The four kinds of attention at equal parameters.
study: kv
match: params
train: {steps: 350, eval_every: 175}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {seed: "0,1,2", attn: "mha,gqa,mqa,mla"}
