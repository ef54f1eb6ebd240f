"""Scores by autograd through transformers, one prompt at a time."""

import torch
from checkpoints import hooked, layers_of
from speakers import chat_tokens


def template_positions(tokenizer, messages, final_only):
    """ChatML, put together piece by piece."""
    tokens, added = [], []
    pieces = [""]
    for message in messages:
        pieces[-1] += f"<|im_start|>{message['role']}\n"
        pieces += [message["content"], "<|im_end|>\n"]
    pieces[-1] += "<|im_start|>assistant\n"
    for number, piece in enumerate(pieces):
        ids = tokenizer.encode(piece)
        if number == len(pieces) - 1 or not (final_only or number % 2):
            added += range(len(tokens), len(tokens) + len(ids))
        tokens += ids
    assert tokens == chat_tokens(tokenizer, messages)
    return tokens, [position for position in added if position]


def log_likelihood(model, tokens, positions):
    ids, at = torch.tensor(tokens), torch.tensor(positions)
    return (
        model(ids[None, : at[-1]], logits_to_keep=at - 1)
        .logits[0]
        .log_softmax(-1)
        .gather(1, ids[at, None])
        .sum()
    )


def weight_statistics(model, targets):
    gradients = {"gate": [], "up": []}
    weights = [w for x in layers_of(model) for name, w in x.mlp.named_parameters() if "down" not in name]
    for target in targets:
        found = torch.autograd.grad(-log_likelihood(model, *target), weights)
        both = torch.cat(found).unflatten(0, (len(layers_of(model)), 2, -1))  # Phi holds them in one weight
        for name, gradient in zip(gradients, both.unbind(1), strict=True):
            gradients[name].append(gradient)
    statistics = {}
    for name, each in gradients.items():
        stacked = torch.stack(each)  # [prompts, layers, neurons, hidden]
        statistics["variance", name] = stacked.var(0, correction=0).sum(-1)
        statistics["abs-sum", name] = stacked.sum(-1).abs().sum(0)
    return statistics


def gain_gradient(model, targets, at=1):
    config = model.config.get_text_config()
    gains = (at * torch.ones(config.num_hidden_layers, config.intermediate_size)).requires_grad_()
    with hooked(model, gains):
        return sum(torch.autograd.grad(log_likelihood(model, *target), gains)[0] for target in targets)


def assert_close(found, expected):
    """Each neuron within 1%, but for those near 0 in their layer."""
    assert (found.dtype, found.device.type, found.shape) == (torch.float32, "cpu", expected.shape)
    floor = 5e-3 * expected.abs().mean(1, keepdim=True)
    assert ((found - expected).abs() <= 0.01 * expected.abs() + floor).all()


def answer_target(tokenizer, messages, answer):
    prompt, ending = chat_tokens(tokenizer, messages), tokenizer.encode(answer + "<|im_end|>")
    return prompt + ending, range(len(prompt), len(prompt) + len(ending))
