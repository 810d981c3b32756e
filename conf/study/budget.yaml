# @package _global_
# Which layout under a cache budget? `plan --cache-budget` prints the layouts and the target for it.
study: budget
max_seeds: 8
recall_seeds: 5
match: params
train: {steps: 300, eval_every: 60, eval_tokens: 16384, save_every: 150}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {layout: "mha,gqa,mqa,mla"}
