# @package _global_
# The quickest way found to a loss of 1.88 on Tiny Shakespeare's characters, on a CPU.
defaults:
  - override /data: shakespeare
  - override /tokenizer: char
heads: 4
model: {layers: 2, width: 64, context: 64}
train: {steps: 300, batch_size: 32, eval_every: 1000, save_every: 1000}
