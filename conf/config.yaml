# Every key can be overridden: python train.py attn=mqa train.steps=2000
# The types are in headlab/training/settings.py.
defaults:
  - schema
  - _self_
  - attn: gqa
  - model: tiny
  - tokenizer: bpe
  - optimizer: muon
  - trainer: auto
  - data: python  # after the others, since a task brings its own recipe
  - study: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

heads: 8
kv_heads: null  # GQA: the divisor of heads nearest a quarter of it
head_dim: null  # model.width / heads
layout: null  # a name such as gqa-kv2-window64 or 3xdelta+mla, which sets what it spells
match: none  # params: size the MLP so that the total equals MHA's

train:  # counted in optimizer steps
  steps: 600  # with init=, no more than three passes over the text
  batch_size: 16  # sequences per step, over all devices
  micro_batch_size: null  # the most that a device takes at once, or auto; gradients accumulate
  lr: null  # 0.01 for Muon or 0.003 for AdamW, × √(128 / model.width)
  warmup_steps: null  # 5% of the steps
  schedule: linear  # after the warm-up: linear (hold, then decay to 0), cosine or inverse_sqrt
  clip: 1.0  # the gradient's largest norm; 0 is off
  label_smoothing: 0.0
  activation_checkpointing: false
  log_every: 10
  eval_every: 150
  eval_tokens: 262144  # at most, along the way; the last step takes the whole split
  save_every: 150
  stop_after: null  # pause here, and leave the schedule as it is

compile: false
seed: 0
out: null  # runs/<time>-<name>
resume: null  # a run's folder
on_existing: refuse  # or resume, when `out` holds a run
init: null  # a model to start from

# For a study or a sweep as a whole.
max_seeds: null  # add seeds up to this many, while gaps are open; a seed= list replaces it
first_seed: 0
baseline: null  # one of the layout= list; else MHA, or the first in order
recall_seeds: 0  # runs of data=recall for each layout; it takes 5 to tell two apart
longer: 4  # before a decision, the best two train this many times as long; 1 is off
margin: 0.02  # a gap in nats per token that is too small to matter
workers: auto  # runs at a time; auto is one per GPU or core in a study, and 1 in a sweep
target:  # the model that it stands in for; `plan --cache-budget` fills these in
  {layers: null, width: null, heads: null, head_dim: null, context: null, cache_budget: null}

wandb:
  mode: auto  # online when logged in, else offline; or online, offline, disabled
  project: null  # $WANDB_PROJECT, else headlab
  entity: null
  group: null  # in a sweep, its folder's name
  name: null  # the head_config; in a sweep, the run's folder's name
  tags: []

hydra:  # headlab writes the run folders itself
  run: {dir: .}
  sweep: {dir: ., subdir: .}
  output_subdir: null
  help:
    header: "Train a model. Add -m to sweep over comma-separated values."
