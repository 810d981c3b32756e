# @package _global_
# A ladder from 3M to 30M parameters, at 6 tokens per parameter: 36 runs, and 5e17 FLOPs in all.
defaults:
  - override /data: fineweb_edu
study: ladder
match: params
longer: 1  # its larger sizes train for longer already
compile: true
data: {max_tokens: 200000000}
tokenizer: {vocab_size: 4096}
model: {name: ladder, layers: 8, context: 1024}
train: {steps: 250, batch_size: 64, eval_every: 200, save_every: 1000}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {seed: "0,1,2", model.width: "128,256,384,512", layout: "mha,gqa,mqa"}
