# What study=scorecard checks. conf/study/scorecard.yaml trains these layouts.
#   gap          the claim: the range of `layout`'s loss minus that of `against`, in nats per token.
#                Without one, the claim is that it recalls less than each of them.
#   word         marks the layouts whose gaps are of this kind
#   last_result  that of docs/results.md. Unless it agrees, a decision on such a gap says so.
- name: MQA is worse than GQA
  published: "+0.013 (Brandon 2024), +0.03 (Smol Training Playbook)"
  layout: mqa-conv4
  against: [gqa-kv4-conv4]
  gap: [0, .inf]
  word: mqa
  last_result: agrees
- name: sharing K and V beats smaller heads at equal cache
  published: "-0.015 (Brandon 2024)"
  layout: mqa-h4-share2-conv4
  against: [mqa-conv4]
  gap: [-.inf, 0]
  word: share
  last_result: agrees
- name: an output gate helps
  published: "-0.045 (Qiu 2025)"
  layout: gqa-kv4-gate-conv4
  against: [gqa-kv4-conv4]
  gap: [-.inf, 0]
  word: gate
  last_result: agrees
- name: a short convolution helps
  published: "-0.023 (Marin)"
  layout: gqa-kv4-conv4
  against: [gqa-kv4]
  gap: [-.inf, 0]
  word: conv
  last_result: agrees
- name: a 3:1 linear hybrid is no worse on loss
  published: "-0.021 (Kimi Linear), -0.07 to -0.11 (Olmo Hybrid)"
  layout: 3xdelta+gqa-kv4-conv4
  against: [gqa-kv4-conv4]
  gap: [-.inf, 0.02]  # the usual margin
  word: delta
  last_result: agrees
- name: pure recurrence recalls worse than attention or a hybrid
  published: "0.68 right, against 0.96 and 1.00 (Olmo Hybrid)"
  layout: delta
  against: [gqa-kv4-conv4, 3xdelta+gqa-kv4-conv4]
  word: delta
  last_result: agrees
- name: a window hybrid neither gains nor loses much loss
  published: "flat (Gemma 3)"
  layout: gqa-kv4-window16-full_every4-conv4
  against: [gqa-kv4-conv4]
  gap: [-0.03, 0.03]  # "much" is what MQA costs in the first finding
  word: window
  last_result: agrees
