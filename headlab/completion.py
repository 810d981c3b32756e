"""Generation in terms of text: prompts in, pieces out, with stop strings."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from headlab import native
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT, Generation, Sampling
from headlab.wording import note


def encode_prompt(tokenizer: Tokenizer, prompt: str, chat: bool) -> list[int]:
    if marker := next((marker for marker in tokenizer.markers if marker in prompt), None):
        cure = "" if chat else " To talk to a chat model, give --chat and only your own words."
        note(f"{marker!r} in the prompt is read as text, not as a token.{cure}")
    if chat:
        turn = {"role": "user", "content": prompt}
        return tokenizer.encode_chat([turn], add_generation_prompt=True)
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    return (start + tokenizer.encode(prompt)) or [tokenizer.eot_id]


class Row:
    """One prompt's continuation. Part of a character, or of a stop string, is held back."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: str, stops: Sequence[str], end_ids: Sequence[int] = ()
    ) -> None:
        self.tokenizer, self.prompt, self.stops, self.end_ids = tokenizer, prompt, stops, end_ids
        self.token_ids: list[int] = []
        self.text = self.held = ""
        self.stopped = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        self.token_ids.append(token)
        if token in self.end_ids:
            piece, self.stopped = self.flush(), True
            return piece
        return self.release(self.tokenizer.decode_bytes([token]), final=False)

    def flush(self) -> str:
        return "" if self.stopped else self.release(b"", final=True)

    def release(self, data: bytes, final: bool) -> str:
        text = self.held + self.decoder.decode(data, final)
        cuts = [text.index(stop) for stop in self.stops if stop in text]
        self.stopped = bool(cuts)
        if not cuts and not final:
            cuts = [i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self.stops)]
        cut = min(cuts, default=len(text))
        self.text += text[:cut]
        self.held = text[cut:]
        return text[:cut]


class Completions:
    """Iterate to get (row, piece of text) as the text is made."""

    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        prompts: Sequence[str],
        max_new_tokens: int,
        sampling: Sampling,
        *,
        stops: Sequence[str] = (),
        chat: bool = False,  # each prompt is a user's turn, in a conversation of its own
        stop_at_eot: bool = True,
        use_cache: bool = True,
        compiled: bool = False,
    ) -> None:
        if "" in stops:
            raise UserError("--stop needs at least one character")
        if compiled and not use_cache:
            raise UserError("--compile decodes with the cache: leave out --no-cache")
        end_ids = tokenizer.end_ids if stop_at_eot else ()
        self.rows = [Row(tokenizer, prompt, stops, end_ids) for prompt in prompts]
        ids = [encode_prompt(tokenizer, prompt, chat) for prompt in prompts]
        context = model.config.context
        if max(map(len, ids)) > context:
            note(f"The model sees only the last {context:,} tokens of a prompt.")
        self.generation = Generation(
            model,
            ids,
            max_new_tokens,
            sampling,
            vocab_size=tokenizer.vocab_size,
            use_cache=use_cache,
            compiled=compiled,
            make_step=native.make_step,
        )

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for tokens in self.generation:
            for index, token in tokens.items():
                yield index, self.rows[index].push(token)
                if self.rows[index].stopped:
                    self.generation.stop(index)
        for index, row in enumerate(self.rows):
            yield index, row.flush()

    def result(self) -> dict[str, Any]:
        made = self.generation
        return {
            "samples": [
                {"prompt": row.prompt, "text": row.text, "token_ids": row.token_ids}
                for row in self.rows
            ],
            "prefill_tokens_per_second": made.prefill_tokens / (made.prefill_seconds or 1),
            "decode_tokens_per_second": made.decode_tokens / (made.decode_seconds or 1),
            "kv_cache_bytes": made.cache.nbytes if made.cache else 0,
        }
