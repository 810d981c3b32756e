# Grouped-query attention: query heads share kv_heads KV heads.
kind: gqa
