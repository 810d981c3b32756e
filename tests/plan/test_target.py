import pytest

from headlab.model import GPT, ModelConfig
from headlab.tools.target import Size, Target, scaling_note

SMALL = Size(4, 64, 8, 8, 128)
LARGE = Size(32, 4096, 32, 128, 32768)


def share_of_mha(layout, size):
    """Of the elements that one layer's real state holds, less a convolution's."""
    model = GPT(ModelConfig(2, size.context, 1, **vars(layout)), seed=None)
    held = model.attentions[0].new_state(1, size.context).tensors[0]
    return held.numel() / (2 * size.heads * size.head_dim * size.context)


@pytest.mark.parametrize("name", ["mha-window128", "delta", "delta-value_heads32-key_heads8"])
def test_a_window_and_a_state_keep_their_share_of_a_full_layer(name):
    large = Size(8, 512, 16, 32, 1024)
    small = large.carry(layout := large.parse(name), SMALL)
    assert share_of_mha(small, SMALL) == share_of_mha(layout, large)
    assert SMALL.carry(small, large) == layout
    assert "at both sizes" in scaling_note(small, SMALL, Target(large, 1))


@pytest.mark.parametrize("context", [256, 512, 1024, 1500, 3000, 32768, 2**20])
def test_a_hybrid_comes_back_as_it_was_listed(context):
    large = Size(32, 4096, 32, 128, context)
    layout = large.parse("3xdelta+gqa-kv8-conv4")
    assert SMALL.carry(large.carry(layout, SMALL), large) == layout


def test_a_hybrid_typed_by_hand_stands_for_the_usual_one():
    for typed, meant in ("3xdelta+gqa", "3xdelta+gqa"), ("delta-key_dim16", "delta-key_dim256"):
        assert SMALL.carry(SMALL.parse(typed), LARGE) == LARGE.parse(meant)


def test_the_note_gives_both_shares_where_a_floor_parts_them():
    target = Target(LARGE, 1, layout="gqa-window512")
    hybrid, window = (LARGE.carry(LARGE.parse(n), SMALL) for n in ("3xdelta+gqa", target.layout))
    assert "1.56% of what a full layer would here, and 0.195% at" in scaling_note(
        hybrid, SMALL, target
    )
    assert "6.25% of what a full layer would here, and 1.56% at" in scaling_note(
        window, SMALL, target
    )
    assert scaling_note(SMALL.parse("gqa-conv4"), SMALL, target) == ""
