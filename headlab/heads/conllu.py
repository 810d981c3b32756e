"""Reading a Universal Dependencies treebank."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from headlab.data import read_text
from headlab.errors import UserError

SIZE_LIMIT = 200_000_000  # characters; the parsed words take many times that in memory


@dataclass(frozen=True)
class Word:
    form: str
    space_before: str  # one space, or none
    governor: int | None  # its index in the sentence; None for the root
    relation: str  # without its subtype: nmod:poss is nmod


Sentence = list[Word]
Row = tuple[str, list[str]]  # where it stands, and its ten fields


def read_conllu(path: str) -> list[Sentence]:
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"{path} is not a file. Give --conllu a treebank's .conllu file")
    text = read_text(file, SIZE_LIMIT + 1)
    if len(text) > SIZE_LIMIT:
        raise UserError(f"{path} is over the limit of {SIZE_LIMIT:,} characters. Give a part of it")
    sentences = [words for rows in split_sentences(text, path) if (words := parse_sentence(rows))]
    if not any(word.governor is not None for words in sentences for word in words):
        raise UserError(f"{path} holds no dependency arcs. Give a parsed CoNLL-U file")
    return sentences


def split_sentences(text: str, path: str) -> Iterator[list[Row]]:
    rows: list[Row] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            yield rows
            rows = []
        elif not line.startswith("#"):
            where, fields = f"{path}, line {number}", line.strip().split("\t")
            if len(fields) != 10:
                raise UserError(
                    f"{where}: CoNLL-U has 10 tab-separated fields a line, not {len(fields)}"
                )
            rows.append((where, [field.strip() for field in fields]))
    yield rows


def parse_sentence(rows: list[Row]) -> Sentence:
    forms = [fields[1] for _, fields in rows if fields[0].isdecimal()]
    words: Sentence = []
    glued = {0}  # the words with no space before them
    for where, (index, form, _, _, _, _, head, relation, _, misc) in rows:
        if re.fullmatch(r"\d+\.\d+", index):  # an empty node has no text
            continue
        if span := re.fullmatch(r"(\d{1,9})-(\d{1,9})", index):
            first, last = map(int, span.groups())
            if "".join(forms[first - 1 : last]) == form:  # do + n't, but not de + el for del
                glued.update(range(first, last))
        else:
            last = len(words) + 1
            if index != str(last):
                raise UserError(
                    f"{where}: expected word {last}, not {index!r}. "
                    "Words count from 1, and a blank line ends a sentence"
                )
            if not re.fullmatch(r"\d{1,9}", head) or int(head) > len(forms) or int(head) == last:
                raise UserError(
                    f"{where}: HEAD must be 0 or the number of another of the sentence's "
                    f"{len(forms)} words, not {head!r}"
                )
            governor = int(head) - 1 if int(head) else None
            space = "" if last - 1 in glued else " "
            words.append(Word(form, space, governor, relation.partition(":")[0]))
        if "SpaceAfter=No" in misc.split("|"):
            glued.add(last)
    return words
