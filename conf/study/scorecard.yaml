# @package _global_
# Published findings (headlab/tools/studies/findings.yaml), on the model and recipe of study=budget.
study: scorecard
max_seeds: 27
first_seed: 2000  # the recipe was chosen on other seeds
recall_seeds: 5
longer: 1
baseline: gqa-kv4-conv4
match: params
model: {layers: 4, width: 64, context: 128}
train: {steps: 300, eval_every: 60, eval_tokens: 16384, save_every: 150}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      layout: "gqa-kv4-conv4,gqa-kv4,mqa-conv4,mqa-h4-share2-conv4,gqa-kv4-gate-conv4,\
        3xdelta+gqa-kv4-conv4,delta,gqa-kv4-window16-full_every4-conv4"
