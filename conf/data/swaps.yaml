# @package _global_
# Follow one of data.items items through a sequence of swaps.
defaults:
  - override /model: micro
  - override /tokenizer: char
data: {name: swaps, task: swaps, items: 3}
train: {steps: 400, eval_every: 200, eval_tokens: 16384, save_every: 200}
