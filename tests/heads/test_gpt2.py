import pytest
import torch

from headlab import checkpoint
from headlab.heads import attention_patterns, head_names, roles
from headlab.heads.survey import repeated_tokens

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M"])
def test_patterns_match_transformers(name):
    from transformers import AutoModelForCausalLM

    model, tokenizer = checkpoint.load(name)
    ids = torch.tensor([tokenizer.encode("The cat sat on the mat because it was tired.")])
    eager = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype="float32")
    expected = torch.cat(eager(ids, output_attentions=True).attentions, 1)
    torch.testing.assert_close(attention_patterns(model, ids), expected, atol=1e-4, rtol=0)


def test_the_known_heads_of_gpt2_lead():
    model, tokenizer = checkpoint.load(GPT2)
    patterns = attention_patterns(model, repeated_tokens(tokenizer, 1024, seed=0))

    def leaders(score, count):
        best = roles.copying(patterns)[score].score.topk(count).indices
        return {head_names(model)[index] for index in best}

    assert leaders("induction", 5) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert leaders("previous_token", 1) == {(4, 11)}
    assert leaders("duplicate_token", 2) == {(3, 0), (0, 5)}
