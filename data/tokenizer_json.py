"""A tokenizer made here, as a Hugging Face tokenizer.json."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def write(tokens: list[str], eot: str, byte_level: bool) -> str:
    vocab = {token: index for index, token in enumerate([*tokens, eot])}
    merges = [_merge(token, vocab) for token in tokens if len(token) > 1]
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.decoder = decoders.ByteLevel() if byte_level else decoders.Fuse()
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([eot])
    return str(tokenizer.to_str())


def _merge(token: str, ranks: dict[str, int]) -> tuple[str, str]:
    """The pair that made a token: encode its bytes, and stop one step short."""
    parts = list(token)
    while len(parts) > 2:
        i = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts[0], parts[1]
