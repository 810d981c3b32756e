# @package _global_
# Which layout under a cache budget? `plan --cache-budget` prints the layouts and the target for it.
study: budget
max_seeds: 8
match: params
train: {steps: 300, eval_every: 50, eval_tokens: 16384, save_every: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {layout: "mha,gqa,mqa,mla"}
