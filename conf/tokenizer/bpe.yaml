# Byte-level BPE, trained on the training split. tokenizer.vocab_size sets its size.
kind: bpe
