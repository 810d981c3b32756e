# GPT-2's 50,257 tokens, downloaded once.
kind: gpt2
