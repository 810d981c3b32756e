"""Reading a Universal Dependencies treebank."""

from typing import NamedTuple

from headlab.data import read_text
from headlab.errors import UserError
from headlab.files import user_path


class Word(NamedTuple):
    form: str
    space_before: str  # one space, or none
    governor: int | None  # its index in the sentence; None for the root
    relation: str  # without its subtype: nmod:poss is nmod


Sentence = list[Word]
Rows = dict[str, list[str]]  # each line's ten fields, by where it stands


def read_conllu(path: str) -> list[Sentence]:
    if not user_path(path).is_file():
        raise UserError(f"{path} is not a file. Give --conllu a treebank's .conllu file")
    blocks: list[Rows] = [{}]
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where, fields = f"{path}, line {number}", line.strip().split("\t")
        if not line.strip():
            blocks.append({})
        elif not line.startswith("#"):
            if len(fields) != 10:
                raise UserError(f"{where}: CoNLL-U has 10 tab-separated fields a line")
            blocks[-1][where] = [field.strip() for field in fields]
    sentences = list(filter(None, map(parse_sentence, blocks)))
    if not any(word.governor is not None for words in sentences for word in words):
        raise UserError(f"{path} holds no dependency arcs. Give a parsed CoNLL-U file")
    return sentences


def parse_sentence(rows: Rows) -> Sentence:
    forms = [form for index, form, *_ in rows.values() if index.isdecimal()]
    indices = {str(n + 1): n for n in range(len(forms))}  # the file counts words from 1
    words: Sentence = []
    glued = {0}  # the words with no space before them
    for where, (index, form, *_, head, relation, _, misc) in rows.items():
        if "." in index:  # an empty node has no text
            continue
        first, _, last = index.partition("-")
        if indices.get(first) != len(words) or (last and last not in indices):
            raise UserError(
                f"{where}: expected word {len(words) + 1}, not {index!r}. "
                "Words count from 1, and a blank line ends a sentence"
            )
        end = int(last or first)
        if "SpaceAfter=No" in misc:
            glued.add(end)
        if last:  # a token of several words: do + n't are written together, de + el are not
            if "".join(forms[len(words) : end]) == form:
                glued.update(range(int(first), end))
        elif head == index or head not in [*indices, "0"]:
            raise UserError(f"{where}: HEAD must be 0 or the number of another word, not {head!r}")
        else:
            space = "" if len(words) in glued else " "
            words.append(Word(form, space, indices.get(head), relation.partition(":")[0]))
    return words
