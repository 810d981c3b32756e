# @package _global_
# Ways to a smaller cache, at equal parameters and a context of eight windows.
study: layouts
max_seeds: 8
recall_seeds: 5
match: params
model: {context: 512}
train: {steps: 300, batch_size: 4, eval_every: 50, eval_tokens: 16384, save_every: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      layout: "gqa,gqa-window64-full_every4,gqa-share2,mqa,delta-full_every4"
