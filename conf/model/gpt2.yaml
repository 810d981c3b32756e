# @package _global_
# GPT-2's block and size: 124M parameters with attn=mha heads=12 tokenizer=gpt2.
model:
  name: gpt2
  layers: 12
  width: 768
  context: 1024
  block: gpt2
  tie_embeddings: true
train:
  micro_batch_size: auto  # what fits the card
