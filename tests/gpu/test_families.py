"""Each family through the Triton operations, against transformers in float32."""

import pytest
import torch
from checkpoints import load_reference
from devices import error, interpreted_in
from families import FAMILIES, make_family
from gradients import gain_gradient
from oracle import random_gains, random_tokens, reference_logits, reference_logprobs, reference_tokens

import icl_engine as icl
from icl_engine.model.checkpoint import Checkpoint
from icl_engine.model.step import indices
from icl_engine.neurons import targets

# The interpreter is slow, so the prompts are short, and so are the windows and the short context.
SHORT = {"sliding_window": 3, "num_key_value_heads": 1}
STEM = random_tokens(6)


@interpreted_in("float32")
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("gemma3", "ministral")])
def test_logits_likelihoods_generation_and_the_gradient_of_the_gains(target, family, tmp_path):
    changes = {"original_max_position_embeddings": 4} if family == "phi3" else {}
    reference = load_reference(make_family(tmp_path, family, **SHORT | changes))
    engine = target.engine(Checkpoint(tmp_path))
    engine.end_tokens, gains = [], random_gains(engine.config)
    prompts, mask = [STEM[:5], STEM[:2]], icl.Mask(gains)

    plain, masked = reference_logits(reference, prompts), reference_logits(reference, prompts, gains)
    found = engine.next_token_logits(prompts, [mask, None])
    assert error(found, torch.stack([masked[0], plain[1]])) < target.model_tolerance
    assert error(found, plain) > 1.5 * target.model_tolerance

    choices = [[5], [5, 6]]
    weighed = engine.loglikelihood([STEM[:2]] * 2, choices, mask)
    found = torch.tensor([logprob for each in weighed for logprob in each.token_logprobs])
    masked, plain = (
        torch.cat([reference_logprobs(reference, STEM[:2], choice, each)[0] for choice in choices])
        for each in (gains, None)
    )
    assert error(found, masked) < target.model_tolerance
    assert target.dtype != torch.float32 or error(found, plain) > 1.5 * target.model_tolerance

    gradient = targets.gain_gradient(engine, [targets.Target(indices(STEM), indices([4, 5]))], gains)[1]
    assert error(-gradient, gain_gradient(reference, [(STEM, [4, 5])], gains)) < 2 * target.model_tolerance

    if family == "phi3" and target.dtype == torch.float32:  # a short graph, then a long one
        (made,) = engine.generate([STEM[:3]], 4, mask)
        assert made.token_ids == reference_tokens(reference, STEM[:3], 4, gains)
