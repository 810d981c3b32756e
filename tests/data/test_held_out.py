"""Nothing that is held out is trained on: a folder's splits, and copies of validation text."""

import random
import re
import textwrap
import tracemalloc

import numpy as np
import pytest

from headlab import migrate
from headlab.data import DataConfig, DataError, Tokenizer, read_text
from headlab.data.overlap import find_overlap
from headlab.data.spool import Split

from .helpers import documents, jsonl, load, prose, write
from .test_downloads import PACKERS, arrow, zipped

# Each folder is what is trained on | what is validated on | what is left out.
FOLDERS = [
    "train.jsonl | validation.jsonl | test.jsonl README.md LICENSE",
    "train.txt | val.txt | test.txt README.md all.txt prepare.py dataset_infos.json",
    "Train.csv | DEV.jsonl | Test.txt notes.md",
    "w/wiki.train.tokens | w/wiki.valid.tokens | w/wiki.test.tokens README.txt",
    "Tales-train.txt | Tales-valid.txt | Tales_all.txt",
    "d/train-00-of-02-a1.jsonl.gz d/train-01-of-02-f9.jsonl.gz | d/validation-0.jsonl | d/eval.csv",
    "train_sft-0.jsonl | | test_sft-0.jsonl test_gen-0.jsonl",
    "trainset.txt | devset.txt | testset.txt",
    "ReviewsTrain.txt | ReviewsDev.txt | ReviewsTest.txt ReadMe.md",
    "trainTweets.jsonl | | testTweets.jsonl all.jsonl",
    "train/neg/1.txt train/pos/the_test.txt | dev/1.txt | test/pos/1.txt words.vocab",
    "de/train.txt en/train.txt | de/dev.txt en/dev.txt | de/test.txt en/test.txt",
    "train/d.arrow | validation/d.arrow | test/d.arrow dataset_dict.json train/state.json",
    "train/a.py train/test_a.py | val/b.py | test/c.py README.md",
    "corpus.txt | corpus_val.txt | corpus_test.txt",
    "part-0.jsonl part-1.jsonl | | test.jsonl README.md load.py",
    "validation.txt | | test.txt",
    "train.txt | | test.txt a.py b.py",
    # Here the words mean something else.
    "a.py b.py test/test_a.py train.py training/loop.py val.py | | README.md",
    "evaluation.md guide/README.md index.md training.md | |",
    "a-valid-excuse.txt dawn.txt the-acid-test.txt the-last-train.txt | |",
    "contest.txt interval.txt restraint.txt | |",
    "CONTEST.txt TheAcidTest.txt TheLastTrain.txt Valley.txt | |",
]


def content(name):
    text = f"{name} {prose(12, name)}"
    if name.endswith(".arrow"):
        return arrow([text])
    if name.endswith(".csv"):
        return f'text\n"{text}"\n'
    data = (jsonl([text]) if ".json" in name else text).encode()
    return PACKERS["gz"](data) if name.endswith(".gz") else data


def names_in(tokens, tokenizer):
    return [text.split()[0] for text in documents(tokens, tokenizer)]


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "zip"])
@pytest.mark.parametrize("folder", FOLDERS, ids=range(len(FOLDERS)))
def test_a_folders_splits_are_respected(tmp_path, folder, packed):
    train, val, left_out = (part.split() for part in folder.split("|"))
    files = {name: content(name) for name in train + val + left_out}
    if packed:
        files = {"set.zip": zipped({f"top/{name}": data for name, data in files.items()})}
    for name, data in files.items():
        write(tmp_path / "test" / name, data)  # the names above the folder do not count
    found = load(tmp_path / "test")
    assert names_in(found.train, found.tokenizer) == train
    if val:
        assert names_in(found.val, found.tokenizer) == val
    else:
        held = found.tokenizer.decode(found.val)
        assert any(f"{name} {prose(12, name)}".endswith(held) for name in train)


def test_what_is_named_or_set_overrules_the_splits(tmp_path, capsys):
    names = ["README.md", "test-0.txt", "test-1.txt", "train.txt", "valid.txt"]
    for name in names:
        write(tmp_path / name, content(name))

    def splits(path, **settings):
        found = load(path, **settings)
        return [names_in(tokens, found.tokenizer) for tokens in (found.train, found.val)]

    assert splits(tmp_path / "*.txt") == [["train.txt"], ["valid.txt"]]
    assert "left out 2 files" in capsys.readouterr().err
    assert splits(tmp_path / "README.md")[0] == ["README.md"]
    assert splits(tmp_path, val_path=str(tmp_path / "test*")) == [["train.txt"], names[1:3]]
    assert splits(tmp_path / "train.txt", val_path=str(tmp_path))[1] == ["valid.txt"]
    assert splits(tmp_path, val_fraction=0.5)[1] != ["valid.txt"]
    assert splits(tmp_path, find_splits=False)[0] == names
    assert [text.split()[0] for text in read_text(tmp_path).split("\n\n")] == names[3:]


def test_moving_a_file_to_another_split_is_seen(tmp_path):
    paths = [
        write(tmp_path / name, content(name)) for name in ("train/x/a", "train/x/b", "val/x/c")
    ]
    before = load(tmp_path)
    paths[1].rename(tmp_path / "val/x/b")
    assert load(tmp_path).val_bytes > before.val_bytes


CHAPTERS = [prose(400, seed) + "\n" for seed in range(12)]
BOOK = "".join(CHAPTERS)
LINES = [prose(9, seed) for seed in range(400)]
SHUFFLED = random.Random(0).sample(LINES, len(LINES))
COPIES = {
    "twice": {"a.txt": BOOK * 2},
    "cut from it": {"train.txt": BOOK, "val.txt": BOOK[5003:8000]},
    "wrapped anew": {"train.txt": BOOK, "val.txt": textwrap.fill(CHAPTERS[3], 30)},
    "chapters": {"all.txt": BOOK, **{f"{n}.txt": text for n, text in enumerate(CHAPTERS)}},
    "a newline": {"a.jsonl": jsonl(LINES + [line + "\n" for line in SHUFFLED])},
    "lines": {"train.txt": "\n".join(LINES), "val.txt": "\n".join(SHUFFLED[:50])},
    "records of a text": {"train.txt": "\n".join(LINES), "val.jsonl": jsonl(SHUFFLED[:50])},
}


@pytest.mark.parametrize("case", COPIES)
def test_validation_text_in_the_training_text_is_refused(tmp_path, case):
    for name, text in COPIES[case].items():
        write(tmp_path / name, text)
    found = load(tmp_path, allow_overlap=True)
    share = found.facts["val_overlap"]
    assert 0.8 < share <= 1
    with pytest.raises(DataError, match=f"{share:.0%} of the .*data.allow_overlap") as error:
        load(tmp_path)  # from the cache
    example = re.search(r"such as .(.+).\. Its", str(error.value))[1].replace("\\n", " ").split()
    assert len(example) > 4
    for tokens in found.train, found.val:
        assert "".join(example) in "".join(found.tokenizer.decode(tokens).split())


@pytest.mark.parametrize("share", [0, 0.07, 0.14, 0.6])
def test_the_share_is_the_part_that_was_copied_and_a_tenth_is_allowed(tmp_path, share):
    copied = int(20_000 * share)
    write(tmp_path / "train.txt", BOOK)
    write(tmp_path / "val.txt", BOOK[777 : 777 + copied] + prose(9000, 99)[: 20_000 - copied])
    found = load(tmp_path, allow_overlap=share > 0.1)
    assert found.facts["val_overlap"] == pytest.approx(share, abs=0.01)
    if share > 0.1:
        with pytest.raises(DataError, match="also in the training text"):
            load(tmp_path)


def test_a_prompt_that_every_record_shares_is_no_copy(tmp_path):
    texts = [f"{prose(40, 'prompt')}\n{prose(40, seed)}" for seed in range(500)]
    assert load(write(tmp_path / "a.jsonl", jsonl(texts))).facts["val_overlap"] < 0.1


def test_the_checks_memory_does_not_grow_with_the_training_text(tmp_path):
    path = write(tmp_path / "spool", prose(250_000))
    val, peaks = Split(path, np.array([0]), np.array([20_000])), []
    for times in 1, 10:
        train = Split(path, np.zeros(times, int), np.full(times, 1_000_000))
        tracemalloc.start()
        assert find_overlap(train, val)[0] > 0.99
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000


def test_an_earlier_run_gets_the_data_that_it_began_with(tmp_path):
    """The hashes are those that 9ec1b91 gave for these files."""
    french = "Là-bas, les élèves déjeunent près de la forêt, où ça sent la crêpe brûlée.\n"
    call = '{"role": "assistant", "reasoning": "Hm", "tool_calls": [{"n": 1.50}]}'
    folders = {
        "df147156591c70de": {"README.md": "About", "train.txt": BOOK * 2, "test.txt": BOOK[:9000]},
        "7171418925a22e87": {
            "mac.txt": french.encode("mac-roman"),
            "damaged.txt": b"No\x92 1\n" + french.encode(),
            "sound.txt": french,
            "chat.jsonl": '{"messages": [{"role": "user", "content": "Hi"}, ' + call + "]}",
        },
    }
    stored = migrate.data_settings({})
    old = {key.removeprefix("data."): value for key, value in stored.items()}
    for expected, files in folders.items():
        for name, data in files.items():
            write(tmp_path / expected / name, data)
        data = DataConfig(path=str(tmp_path / expected), **old)
        assert migrate.corpus_as_before(data, Tokenizer.for_bytes()).data_hash == expected
    assert load(tmp_path / "df147156591c70de", **old).data_hash == "df147156591c70de"
    assert migrate.data_settings({"data.find_splits": True})["data.find_splits"]
