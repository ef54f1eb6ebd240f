"""What transformers answers, one prompt at a time, and inputs to ask it about."""

import json

import torch
from checkpoints import hooked


def random_gains(config, seed=0, spread=0.8):
    uniform = torch.rand(config.layers, config.neurons, generator=torch.Generator().manual_seed(seed))
    return 1 + spread * (2 * uniform - 1)


def random_tokens(length, seed=0):
    return torch.randint(3, 250, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def branching_prompts():
    """A shared stem, a branch of a branch, a prefix of another, a duplicate, a stranger and a single token."""
    stem = random_tokens(70)
    long = stem + random_tokens(21, 1)
    return [long, stem[:33] + random_tokens(5, 2), stem, [*long[:80], 4], random_tokens(18, 3), long, [7]]


@torch.no_grad()
def reference_logits(model, prompts, gains=None):
    with hooked(model, gains):
        return torch.cat([model(torch.tensor([p]), logits_to_keep=1).logits[0] for p in map(list, prompts)])


def reference_tokens(model, prompt, count, gains=None):
    """Greedy, with the end-of-turn token if it comes."""
    ids = torch.tensor([list(prompt)], dtype=torch.long)
    with hooked(model, gains):
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return made[0, len(prompt) :].tolist()


def distance(first, second):
    assert first.shape == second.shape
    return (first - second).abs().max().item()


def edit_json(path, *removed, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in removed}))


@torch.no_grad()
def reference_logprobs(model, prompt, continuation, gains=None):
    """Of each token of the continuation, and whether each is the likeliest. Its last token is not fed."""
    with hooked(model, gains):
        logits = model(
            torch.tensor([[*prompt, *continuation[:-1]]]), logits_to_keep=len(continuation)
        ).logits[0]
    tokens = torch.tensor(continuation)
    return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0], bool((logits.argmax(-1) == tokens).all())


def likelihood_error(found, model, pairs, gains=None):
    """The largest distance from transformers, of a token or of a whole continuation."""
    errors = []
    for each, pair in zip(found, pairs, strict=True):
        expected, _ = reference_logprobs(model, *pair, gains)
        errors += [
            distance(torch.tensor(each.token_logprobs), expected),
            abs(each.logprob - expected.sum().item()),
        ]
    return max(errors)


def branching_pairs():
    """After some of `branching_prompts`: one token, a choice that starts another, a fork, a long one and a repeat."""
    choices = [[5], [5, 6], [5, 6, 7], [5, 9, 7], [8], random_tokens(14, 4), [5, 6]]
    return [(prompt, choice) for prompt in branching_prompts()[1:] for choice in choices]
