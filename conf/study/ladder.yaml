# @package _global_
# The same layouts at four sizes. The steps are the smallest size's, and grow with the parameters.
study: ladder
match: params
longer: 1  # its larger sizes train for longer already
heads: 4
model: {layers: 2}
train: {steps: 100, eval_every: 50, eval_tokens: 16384, save_every: 100}
hydra:
  mode: MULTIRUN
  sweeper:
    params: {seed: "0,1,2,3", model.width: "32,48,64,96", layout: "mha,mqa"}
