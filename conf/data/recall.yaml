# @package _global_
# Keys and values, then the keys again. data.key_tokens=2 makes it harder.
defaults:
  - override /model: micro
  - override /tokenizer: char
data: {name: recall, task: recall}
model: {tie_embeddings: true}  # an answer is a copy of an input
# The rate is half the usual one. A higher one leaves more hybrids without a far look-up.
train: {lr: 0.007, steps: 360, batch_size: 8, eval_every: 180, eval_tokens: 16384, save_every: 180}
