"""The page in a real browser."""

import pytest
import torch

from headlab.data import Tokenizer
from headlab.heads import attention_patterns, head_names, remove_heads
from headlab.heads.page import render
from headlab.heads.probes import residual_stream
from headlab.heads.survey import survey
from tests.heads.browser import chromium
from tests.helpers import random_ids, random_model

pytestmark = pytest.mark.slow
BYTES = Tokenizer.for_bytes()
TOKENS = "#tokens button"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    def open_page(model, prompt, name="small", tokenizer=BYTES):
        result = survey(model, tokenizer, random_ids(200).tolist(), [], 128, 0)
        ids = tokenizer.encode(prompt)
        page = render(model, tokenizer, ids, result | {"model": name, "text": name})
        (tmp_path / "heads.html").write_text(page, "utf-8")
        browser.open(tmp_path / "heads.html")
        return attention_patterns(model, torch.tensor([ids]))[0]

    yield open_page
    assert not browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded")
    requests = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert requests == [(tmp_path / "heads.html").as_uri()]


def test_hover_shows_the_chosen_heads_weights_and_the_tokens_stream(browser, show):
    model = random_model()
    patterns = show(model, "abcdefgh")
    browser.click("button.cell", 11)
    assert browser.each("#head") == ["1.3"]
    browser.hover(TOKENS, 5)
    weight, key = patterns[11, 5].max(0)
    assert browser.each("#reading")[0].startswith(f"f → {'abcdefgh'[key]} {weight:.2f}")
    drawn = torch.zeros(8, 8)
    drawn[*torch.tril_indices(8, 8)] = torch.tensor(browser.each("line", "style.opacity * 1"))
    torch.testing.assert_close(drawn[5], patterns[11, 5], atol=1e-4, rtol=0)
    assert drawn.sum() == pytest.approx(1, abs=1e-3), "the other queries' lines are hidden"

    terms = residual_stream(model, torch.tensor([list(b"abcdefgh")]))[:, 0, 5]
    shares = (terms.norm(dim=1) / terms.cumsum(0).norm(dim=1))[1:]
    shown = [float(text) for text in browser.each("#stream td:nth-child(even)")]
    assert shown == pytest.approx(shares.tolist(), abs=0.006)


@pytest.mark.parametrize("clicks", [(6, 2), (2, 6)])
def test_choosing_two_tokens_ranks_the_heads_that_link_them(browser, show, clicks):
    model = random_model("mla")
    patterns = show(model, "abcdefgh")
    for token in clicks:
        assert browser.each("#ranking", "hidden") == [True]
        browser.click(TOKENS, token)
    best = ["{}.{}".format(*head_names(model)[i]) for i in patterns[:, 6, 2].topk(8).indices]
    assert browser.each("#ranked button span:first-child") == best
    assert browser.each("#head") == best[:1]
    browser.click("#ranked button", 2)
    assert browser.each("#head") == [best[2]]
    browser.click(TOKENS, 2)
    assert browser.each("#ranking", "hidden") == [True]


def test_maps_frame_the_kv_groups_of_a_pruned_model(browser, show):
    show(remove_heads(random_model(), [(0, 1), *((1, head) for head in range(8))]), "a")
    assert browser.each(".shared .group", "children.length") == [3, 4]
    assert browser.each(".layer")[1] == "1no heads"
    browser.click("#tabs button", 8)
    values = torch.tensor([float(text) for text in browser.each("button.cell")])
    assert values.norm() == pytest.approx(1, abs=0.02), "importance has length 1 in a layer"


def test_a_long_prompt_is_a_matrix_that_answers_hover(browser, show):
    show(random_model(context=64), "a" * 20 + "b" + "c" * 20)
    browser.hover("#matrix")
    assert browser.each("#reading")[0].startswith("b → b ")


def test_markup_in_a_prompt_or_a_name_stays_text(browser, show):
    hostile = "</script><script>ran=1</script><img/src='x'/onerror=ran=1><!--<script>&amp;$data\"\\"

    class OneToken(type(BYTES)):  # markup can only act where a token holds all of it
        def decode_bytes(self, ids):
            return hostile.encode()

    show(random_model(), "ab", name=hostile, tokenizer=OneToken())
    browser.click(TOKENS, 0)
    browser.click(TOKENS, 1)
    assert browser.each(TOKENS) == [hostile] * 2
    assert browser.each("h1") == [f"Heads of {hostile}"]
    assert hostile in browser.each("#link")[0]
    assert browser.run("[typeof ran, document.images.length, document.scripts.length]") == [
        "undefined",
        0,
        2,
    ]
