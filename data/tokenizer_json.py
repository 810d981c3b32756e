"""A tokenizer made here, as a Hugging Face tokenizer.json."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from .tokenizer import EOT, UNSPELLING, Tokenizer

SPELLING = {byte: character for character, byte in UNSPELLING.items()}


def spell(token: bytes) -> str:
    """As a Hugging Face vocabulary writes these bytes."""
    return token.decode("latin-1").translate(SPELLING)


def write(ours: Tokenizer) -> str:
    byte_level = ours.kind != "char"
    tokens = [spell(token) if byte_level else token.decode() for token in ours.tokens[:-1]]
    vocab = {token: index for index, token in enumerate([*tokens, EOT])}
    merges = [_merge(token, vocab) for token in tokens if len(token) > 1]
    theirs = tokenizers.Tokenizer(models.BPE(vocab, merges))
    theirs.decoder = decoders.ByteLevel() if byte_level else decoders.Fuse()
    if byte_level:
        theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.add_special_tokens([EOT])
    return str(theirs.to_str())


def _merge(token: str, ranks: dict[str, int]) -> tuple[str, str]:
    """The pair that made a token: encode its bytes, and stop one step short."""
    parts = list(token)
    while len(parts) > 2:
        i = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts[0], parts[1]
