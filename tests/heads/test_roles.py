"""Each score on patterns that were built to have a known answer."""

import math

import pytest
import torch
from pytest import approx

from headlab.heads import roles
from headlab.heads.survey import HALFWAY, roles_of

N = 10  # tokens in a copy
T = 2 * N + 1


def looks(key_of, length=T):
    """A head whose query i puts all its weight on key_of(i)."""
    return torch.eye(length)[[max(0, key_of(i)) for i in range(length)]]


def uniform(length=T):
    return torch.ones(length, length).tril() / torch.arange(1, length + 1)[:, None]


def heads(*patterns):
    return torch.stack(patterns)[None].expand(2, -1, -1, -1)


@pytest.mark.parametrize(
    ("score", "expected", "queries"),
    [
        ("previous_token", [1, 0, 0, 0, 0.25], range(2, T)),
        ("duplicate_token", [0, 1, 0, 0, 0], range(N + 1, T)),
        ("induction", [0, 0, 1, 0, 0.75], range(N + 1, T)),
    ],
)
def test_offset_scores_tell_the_three_heads_apart(score, expected, queries):
    previous, duplicate, induction = (looks(lambda i, k=k: i - k) for k in (1, N, N - 1))
    mixed = 0.25 * previous + 0.75 * induction
    patterns = heads(previous, duplicate, induction, looks(lambda i: 0), mixed, uniform())
    tally = roles.copying(patterns)[score]
    chance = sum(1 / (i + 1) for i in queries) / len(queries)
    assert tally.score.tolist() == approx([*expected, chance])
    assert tally.chance == approx(chance)


def test_first_token_and_entropy():
    two_keys = (looks(lambda i: i) + looks(lambda i: 0)) / 2
    patterns = heads(looks(lambda i: 0), two_keys, uniform())
    first, entropy = roles.first_token(patterns), roles.entropy(patterns)
    assert first.score.tolist() == approx([1, 0.5, first.chance])
    most = math.log(math.factorial(T)) / (T - 1)
    assert entropy.score.tolist() == approx([0, math.log(2), most])
    assert entropy.chance == approx(most)


def test_positional_finds_the_offset_behind_the_sink():
    resting = 0.9 * looks(lambda i: 0) + 0.1 * looks(lambda i: i - 1)
    patterns = heads(
        looks(lambda i: i), resting, looks(lambda i: i - 3), looks(lambda i: min(i, 1))
    )
    share, offset = roles.positional(patterns).score.max(1)
    assert share.tolist() == approx([1, 1, (T - 4) / (T - 2), 1 / (T - 2)])
    assert offset[:3].tolist() == [0, 1, 3]


def test_rare_token_seeks_the_rarest_earlier_token_after_position_0():
    counts = torch.tensor([1, 9, 9, 5, 7, 5, 2, 1]).expand(2, -1)
    # Queries 0 to 3 see nothing, or only ties. The rarest for 4 to 7: {3}, {3}, {3, 5}, {6}.
    right = looks([0, 0, 0, 0, 3, 3, 5, 6].__getitem__, 8)
    resting = 0.9 * looks(lambda i: 0, 8) + 0.1 * right
    common, previous = looks(lambda i: min(i, 1), 8), looks(lambda i: i - 1, 8)
    tally = roles.rare_token(heads(right, resting, common, previous), counts)
    assert tally.score.tolist() == [1, 1, 0, 0.75]
    assert tally.chance == approx((1 / 3 + 1 / 4 + 2 / 5 + 1 / 6) / 4)


def test_random_heads_score_the_stated_chance_where_only_the_largest_weight_counts():
    generator = torch.Generator().manual_seed(0)
    patterns = torch.rand(1000, 1, T, T, generator=generator).tril()
    rare = roles.rare_token(patterns, torch.randint(1, 6, (1000, T), generator=generator))
    assert rare.score.item() == approx(rare.chance, abs=0.01)
    positional = roles.positional(patterns)
    assert positional.score.max().item() == approx(positional.chance, abs=0.01)


def test_brackets_match_nested_pairs_inside_tokens():
    pieces = ["(", "a", ")", " f(", "x[", "1", "]", "(", ")", "}", "),", "()", "]"]
    assert roles.bracket_pairs(pieces).nonzero().tolist() == [[6, 4], [10, 3]]
    matching = looks(lambda i: {6: 4, 10: 3}.get(i, 0), 13)
    nearest = looks(lambda i: {6: 4, 10: 7}.get(i, 0), 13)
    tally = roles.brackets(heads(matching, nearest, uniform(13)), [pieces, pieces])
    assert tally.score.tolist() == approx([1, 0.5, (1 / 7 + 1 / 11) / 2])
    assert (tally.chance, tally.cases) == (approx((1 / 7 + 1 / 11) / 2), 4)


def test_tallies_of_unequal_batches_add_up_to_the_whole():
    patterns = torch.rand(3, 2, T, T, generator=torch.Generator().manual_seed(0)).tril()
    parts, whole = (
        roles.entropy(patterns[:1]) + roles.entropy(patterns[1:]),
        roles.entropy(patterns),
    )
    assert parts.score.tolist() == approx(whole.score.tolist())
    assert parts.chance == approx(whole.chance)


@pytest.mark.parametrize(
    ("scores", "cases", "expected"),
    [
        ({"induction": 0.59, "positional": 0.89}, 100, []),
        ({"induction": 0.61}, 100, ["induction"]),
        ({"brackets": 1.0, "positional": 1.0}, 9, []),
        (
            {"previous_token": 1.0, "positional": 0.9},
            100,
            ["previous-token", "positional (1 back)"],
        ),
    ],
)
def test_a_role_needs_a_clear_score_and_enough_cases(scores, cases, expected):
    tallies = dict.fromkeys([*HALFWAY, "positional"], roles.Tally(torch.ones(1), cases / 5, cases))
    assert roles_of(dict.fromkeys(tallies, 0.2) | {"offset": 1} | scores, tallies) == expected
