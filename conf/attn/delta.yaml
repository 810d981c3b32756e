# Gated DeltaNet: linear attention, with a state of fixed size in place of a cache.
kind: delta
