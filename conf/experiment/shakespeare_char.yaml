# @package _global_
# The quickest way found to a loss of 1.88 on Tiny Shakespeare's characters, on a CPU.
defaults:
  - override /data: shakespeare
  - override /tokenizer: char
heads: 2
model: {layers: 2, width: 64, mlp_width: 128, context: 64}
optimizer: {momentum: 0.7}
train: {steps: 230, batch_size: 32, lr: 0.03, eval_every: 230, save_every: 230}
