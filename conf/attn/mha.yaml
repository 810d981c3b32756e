# Multi-head attention: a KV head for each query head.
kind: mha
