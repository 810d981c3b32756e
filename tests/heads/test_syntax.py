from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from headlab.data import DataError, Tokenizer
from headlab.errors import UserError
from headlab.heads import attention_patterns
from headlab.heads.conllu import read_conllu
from headlab.heads.syntax import align, arcs, observe, score_relations
from tests.heads.treebank import FAR, NEAR, conllu
from tests.helpers import random_model

BYTES = Tokenizer.for_bytes()


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "a.conllu").write_bytes(text.encode(encoding))
        return read_conllu(str(tmp_path / "a.conllu"))

    return from_text


def test_words_are_tokenized_as_they_are_written(read):
    (words,) = read(
        conllu(
            "1 Él 2 nsubj:pass, 2-3 don't _ _ SpaceAfter=No, 2 do 0 root, 3 n't 2 advmod, "
            "3.1 gap, 4 ; 2 punct, 5-6 del, 5 de 6 case, 6 el 2 obl SpaceAfter=No, 7 # 2 punct"
        )
    )
    assert [(word.governor, word.relation) for word in words[:2]] == [(1, "nsubj"), (None, "root")]
    sentence = align(words, BYTES, 64)
    assert sentence.ids == [BYTES.eot_id, *"Él don't; de el#".encode()]
    assert sentence.owners == [-1, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 4, 4, 4, 5, 5, 5, 6]


@pytest.mark.parametrize(("context", "text"), [(18, "Now cats eat fish"), (17, "Now cats eat")])
def test_a_long_sentence_keeps_the_whole_words_that_fit(read, context, text):
    sentence = align(read(conllu(NEAR))[0], BYTES, context)
    assert BYTES.decode(sentence.ids) == text
    assert ((("obj", "governor"), 3, 2) in arcs(sentence)) == ("fish" in text)
    assert len(sentence.words) == len(text.split())


def test_a_subject_head_beats_the_fixed_offset_and_a_previous_word_head_only_ties(read):
    sentences = [
        align(words, BYTES, 64) for words in read(conllu(NEAR, NEAR, NEAR, NEAR, FAR, FAR) * 20)
    ]

    def patterns(sentence):
        owners = torch.tensor(sentence.owners)
        previous_word = (owners[:, None] - 1 == owners).float()
        subject = (owners[:, None] > 1) * (owners == 1) * 0.04
        # Neither the sink nor one strong token outweighs the five tokens of " cats".
        subject[:, 0], subject[:, 1] = 0.65, 0.15
        return torch.stack([previous_word, subject])

    found = score_relations(((s, patterns(s)) for s in sentences), [(0, 0), (3, 1)])
    rows = {(row["relation"], row["looks_at"]): SimpleNamespace(**row) for row in found}
    subject, obj = rows["nsubj", "dependent"], rows["obj", "governor"]
    assert (subject.layer, subject.head, subject.arcs, subject.accuracy) == (3, 1, 60, 1)
    assert (subject.baseline, subject.offset, subject.clear) == (approx(2 / 3), 1, True)
    assert subject.chance == approx((1 / 2 + 1 / 2 + 1 / 3) / 3)
    assert (obj.layer, obj.accuracy, obj.baseline, obj.clear) == (0, 1, 1, False)


def test_sentences_run_in_unpadded_batches_and_keep_their_own_patterns(read):
    sentences = [align(words, BYTES, 32) for words in read(conllu(NEAR, NEAR, FAR) * 40)]
    model, rows = random_model(), []
    with model.register_forward_pre_hook(lambda _, arguments: rows.append(len(arguments[0]))):
        observed = list(observe(model, sentences))
    assert sorted(rows) == [19, 21, 24, 28, 28]
    for sentence, patterns in observed[::17]:
        alone = attention_patterns(model, torch.tensor([sentence.ids]))[0]
        torch.testing.assert_close(patterns, alone)


def test_the_best_of_many_random_heads_is_not_flattered(read):
    sentence, generator = align(read(conllu(NEAR))[0], BYTES, 64), torch.Generator().manual_seed(0)
    observed = ((sentence, torch.rand(200, 18, 18, generator=generator) ** 50) for _ in range(120))
    found = score_relations(observed, [(0, head) for head in range(200)])
    leads = [row["accuracy"] - row["chance"] for row in found]
    assert sum(leads) / len(leads) == approx(0, abs=0.08)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_saved_on_windows_read_the_same(read, encoding):
    french = "1 José 2 nsubj, 2 était 0 root, 3 à 4 case, 4 l’hôtel 2 obl"
    # chardet needs a sentence or so: on these four words alone it guesses Windows-1250.
    comment = (
        "# source = Une journée à la mer, où les élèves ont goûté des crêpes près du château\n"
    )
    text = comment + conllu(french, NEAR, FAR)
    assert read(text.replace("\n", "\r\n").strip(), encoding) == read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("# a comment\n", "no dependency arcs"),
        ("Plain prose.\n", "line 1: CoNLL-U has 10 tab-separated"),
        (conllu("1 a _ _, 2 b _ _"), "line 2: HEAD must be"),
        (conllu("1 a 0 root, 2 b 3 obj"), "line 3: HEAD must be"),
        (conllu(f"{NEAR}, {NEAR}"), "line 6: expected word 5"),
        (conllu(f"1 a {'9' * 5000} obj"), "line 2: HEAD must be"),
        ("\0" * 100, "binary"),
    ],
    ids=range(8),
)
def test_a_faulty_file_is_refused_with_its_line(read, text, message):
    with pytest.raises((UserError, DataError), match=message):
        read(text)


def test_a_latin_1_file_is_read(read):
    (words,) = read(conllu("1 café 2 nsubj, 2 b 0 root"), "latin-1")
    assert [word.form for word in words] == ["café", "b"]
