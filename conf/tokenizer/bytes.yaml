# One token a UTF-8 byte.
kind: bytes
