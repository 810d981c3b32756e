# Multi-query attention: one KV head.
kind: mqa
