# @package _global_
# One width cut into more and smaller heads, as in Table 3 (A) of the Transformer paper.
defaults:
  - override /attn: mha
study: heads
max_seeds: 8
train: {steps: 300, eval_every: 50, eval_tokens: 16384, save_every: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {heads: "1,2,4,8,16,32"}
