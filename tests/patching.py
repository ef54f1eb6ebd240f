"""Patches, cuts, activations, attention and gradients by transformers hooks, one prompt at a time."""

from contextlib import ExitStack, contextmanager

import torch
from checkpoints import hooked, layers_of, part_of

import icl_engine as icl

SITES = ("residual", "neurons", "heads", "attention_output", "ffn_output")


def random_patch(config, layer, site="residual", mode="replace", at="last", head=None, seed=0):
    width = config.width(site) if head is None else config.head_dim
    rows = [len(at)] if isinstance(at, list) and seed % 2 else []
    vector = torch.randn(*rows, width, generator=torch.Generator().manual_seed(seed))
    return icl.Patch(layer, 2 * vector, site, mode, at, head)


def together(patches):
    return () if patches is None else patches if isinstance(patches, tuple) else (patches,)


def tokens_at(at, last, length):
    """The positions that `at` names, in a sequence of `length` whose prompt ends at the position `last`."""
    if isinstance(at, str):
        return {"last": [last], "answer": list(range(last, length)), "all": list(range(length))}[at]
    return [each % (last + 1) for each in ([at] if isinstance(at, int) else at)]


@contextmanager
def at_site(model, layer, site, change):
    """`change` is given the site's activations as [prompts, tokens, width], and may return others."""

    def changed(values):
        made = change(values.view(-1, *values.shape[-2:]))  # OPT's FFN has no axis of prompts
        return None if made is None else made.view(values.shape)

    block = layers_of(model)[layer]
    if site in ("neurons", "heads"):
        module = part_of(block, "down" if site == "neurons" else "out")
        handle = module.register_forward_pre_hook(lambda _, args: changed(args[0]))
    else:
        outputs = {"attention_output": part_of(block, "out"), "ffn_output": part_of(block, "down")}
        if hasattr(block, "post_feedforward_layernorm"):
            outputs = dict(
                zip(outputs, (block.post_attention_layernorm, block.post_feedforward_layernorm), strict=True)
            )
        handle = outputs.get(site, block).register_forward_hook(lambda _, __, output: changed(output))
    with handle:
        yield


@contextmanager
def eager(model):
    """The default attention takes no mask for each head, and gives no weights."""
    text = model.get_decoder()
    before = text.config._attn_implementation
    text.set_attn_implementation("eager")
    try:
        yield
    finally:
        text.set_attn_implementation(before)


@contextmanager
def cut_off(model, cut, last):
    def masked(_, args, options):
        mask = options["attention_mask"]
        mask = torch.where(mask < 0, -torch.inf, 0.0).repeat(1, heads // mask.shape[1], 1, 1)
        for query in tokens_at(cut.queries, last, mask.shape[2]):
            mask[
                0, slice(None) if cut.head is None else cut.head, query, tokens_at(cut.keys, last, 0)
            ] = -torch.inf
        return args, options | {"attention_mask": mask}

    heads = model.config.get_text_config().num_attention_heads
    with ExitStack() as stack:
        stack.enter_context(eager(model))
        for layer in cut.layers:
            attention = part_of(layers_of(model)[layer], "attention")
            stack.enter_context(attention.register_forward_pre_hook(masked, with_kwargs=True))
            stack.enter_context(at_site(model, layer, "heads", torch.nan_to_num))  # where no key is left
        yield


@contextmanager
def patched(model, patches, last, gains=None):
    """For a pass over a whole sequence, in which the prompt ends at the position `last`."""

    def changer(patch):
        def change(values):
            vector, values = patch.vector.to(values), values.clone()
            vector = vector if vector.ndim else vector.expand(values.shape[-1])
            first, tokens = (patch.head or 0) * vector.shape[-1], tokens_at(patch.at, last, values.shape[1])
            part = slice(None), tokens, slice(first, first + vector.shape[-1])
            if patch.mode != "replace":
                vector = values[part] + vector if patch.mode == "add" else values[part] * vector
            values[part] = vector
            return values

        return change

    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(hooked(model, gains))
        for each in sorted(together(patches), key=lambda each: isinstance(each, icl.Patch)):
            is_cut = isinstance(each, icl.Cut)
            stack.enter_context(
                cut_off(model, each, last) if is_cut else at_site(model, each.layer, each.site, changer(each))
            )
        yield


def patched_logits(model, prompt, patches, gains=None, fed=()):
    """After the prompt, and after each token that is `fed` after it."""
    with patched(model, patches, len(prompt) - 1, gains):
        return model(torch.tensor([[*prompt, *fed]]), logits_to_keep=len(fed) + 1).logits[0]


def patched_logprobs(model, prompt, continuation, patches, gains=None):
    logprobs = patched_logits(model, prompt, patches, gains, continuation[:-1]).log_softmax(-1)
    return logprobs[range(len(continuation)), continuation]


def patched_tokens(model, prompt, count, patches, gains=None):
    made = []
    for _ in range(count):
        made.append(int(patched_logits(model, prompt, patches, gains, made)[-1].argmax()))
    return made


def _seen(model, site, tokens):
    seen = []
    with ExitStack() as stack:
        for layer in range(len(layers_of(model))):
            stack.enter_context(at_site(model, layer, site, lambda values: seen.append(values) or values))
        return seen, model(torch.tensor([list(tokens)])).logits[0]


def reference_activations(model, prompt, site, patches=None, gains=None, at=-1):
    with patched(model, patches, len(prompt) - 1, gains):
        return torch.cat(_seen(model, site, prompt)[0])[:, at]


def reference_attention(model, prompt, patches=None, gains=None):
    """[layers, heads, queries, keys]"""
    seen = []
    with patched(model, patches, len(prompt) - 1, gains), eager(model), ExitStack() as stack:
        for attention in (part_of(layer, "attention") for layer in layers_of(model)):
            stack.enter_context(
                attention.register_forward_hook(lambda _, __, output: seen.append(output[1][0]))
            )
        model(torch.tensor([list(prompt)]))
    return torch.stack(seen).nan_to_num()


@torch.no_grad()
def reference_lens(model, prompt, patches=None, gains=None):
    """What the model gives with each layer's residual in the place of the last layer's."""
    residuals, last = (
        reference_activations(model, prompt, "residual", patches, gains),
        len(layers_of(model)) - 1,
    )
    return torch.cat([patched_logits(model, prompt[:1], icl.Patch(last, each)) for each in residuals])


def reference_gradients(model, prompt, continuation, site, gains=None):
    """[layers, the prompt's tokens, width]"""
    with hooked(model, gains):
        seen, logits = _seen(model, site, [*prompt, *continuation[:-1]])
    logprob = logits[len(prompt) - 1 :].log_softmax(-1)[range(len(continuation)), continuation].sum()
    return torch.cat(torch.autograd.grad(logprob, seen))[:, : len(prompt)]
