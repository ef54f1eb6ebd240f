"""Each scoring method against autograd and hooks on transformers, one prompt at a time."""

import shutil

import pytest
import torch
from checkpoints import load_reference, make_checkpoint
from gradients import (
    answer_target,
    assert_close,
    gain_gradient,
    log_likelihood,
    template_positions,
    weight_statistics,
)
from speakers import chat, chat_tokens, make_inst_tokenizer, sentences
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.errors import ArgumentError, PromptError
from icl_engine.methods import scores as scoring
from icl_engine.runtime import memory

SHOWN = ("the film was good", "yes", "it is bad", "no")
TEXTS = sentences(5)
# A shared prefix, a shorter one, none, and one prompt twice.
CHATS = [
    *(chat(text, *SHOWN) for text in [*TEXTS, TEXTS[0]]),
    chat("é and 。", *SHOWN[:2]),
    chat("good", *SHOWN[2:], system=""),
]
VARIANTS = {"llama": {}, "window": {"model_type": "mistral", "sliding_window": 9}}


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("scores"), **VARIANTS[request.param])


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=["cpu-native", "torch", "reference"])
def engine(request, folder):
    return icl.Engine.load(folder, "cpu", backend=request.param)


@pytest.fixture(params=["whole", "in pieces"])
def memory_use(request, monkeypatch):
    """In pieces: uneven shards, a tape for each prompt or two, and one layer at a time."""
    if request.param == "in pieces":
        monkeypatch.setattr(scoring, "SHARD_PROMPTS", 3)
        monkeypatch.setattr(memory, "working_bytes", lambda _: 1)
        monkeypatch.setattr(memory, "tuning_bytes", lambda _: 1)


@pytest.fixture(scope="module")
def statistics(reference):
    model, tokenizer = reference
    return {
        method: weight_statistics(model, [template_positions(tokenizer, each, final) for each in CHATS])
        for method, final in (("final-word", True), ("cgvst", False))
    }


@pytest.mark.parametrize("method", ["final-word", "cgvst"])
def test_weight_gradient_scores(engine, statistics, memory_use, method):
    for (statistic, weight), expected in statistics[method].items():
        assert_close(icl.neuron_scores(engine, CHATS, method, statistic=statistic, weight=weight), expected)


def test_the_default_is_the_papers_and_the_others_would_not_pass_for_it(engine, statistics):
    found = icl.neuron_scores(engine, CHATS)
    expected = statistics["final-word"]["variance", "gate"]
    assert_close(found, expected)
    sample_variance = expected * len(CHATS) / (len(CHATS) - 1)
    for other in (
        statistics["cgvst"]["variance", "gate"],
        statistics["final-word"]["variance", "up"],
        sample_variance,
    ):
        with pytest.raises(AssertionError):
            assert_close(found, other)


def test_attribution(engine, reference, memory_use):
    model, tokenizer = reference
    chats = [chat(text) for text in [*TEXTS, TEXTS[0], TEXTS[0]]]
    answers = ["yes", ["no", "bad"], "très négatif。", " good", "\nno", "yes", "yes and no"]
    firsts = [answer if isinstance(answer, str) else answer[0] for answer in answers]
    targets = [answer_target(tokenizer, *pair) for pair in zip(chats, firsts, strict=True)]
    assert_close(icl.neuron_scores(engine, chats, "attribution", answers), gain_gradient(model, targets))


@torch.no_grad()
def active_shares(model, tokenizer, chats):
    seen = []
    handles = [
        layer.mlp.act_fn.register_forward_hook(lambda _, __, output: seen.append(output[0] > 0))
        for layer in model.model.layers
    ]
    for messages in chats:
        model(torch.tensor([chat_tokens(tokenizer, messages)]))
    for handle in handles:
        handle.remove()
    return torch.stack([torch.cat(seen[i :: len(handles)]).double().mean(0) for i in range(len(handles))])


@pytest.mark.parametrize("given", [False, True], ids=["against zero-shot", "against other tasks"])
def test_lape(engine, reference, memory_use, given):
    chats = [chat(text, *SHOWN) for text in TEXTS]
    others = [[chat(text, system=system) for text in TEXTS[:4]] for system in ("Label 1 2 3", "?")]
    groups = [chats, *(others if given else [[chat(text) for text in TEXTS]])]
    shares = torch.stack([active_shares(*reference, group) for group in groups])
    normalised = shares / shares.sum(0)
    entropy, own = -torch.xlogy(normalised, normalised).sum(0), shares[0] > shares[1:].amax(0)
    found = icl.neuron_scores(engine, chats, "lape", others=others if given else None)
    assert 20 < own.sum() < own.numel() - 20
    assert found[own].min() > found[~own].max()
    ranked = entropy[own][found[own].argsort(descending=True)]
    assert ranked.diff().min() > -1e-3 and ranked[-1] - ranked[0] > 0.02


def test_random(tiny_engine):
    first, again, other = (icl.neuron_scores(tiny_engine, [], "random", seed=seed) for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)
    assert (first.dtype, first.shape) == (torch.float32, (3, 106))
    assert (first.flatten().sort().values - torch.linspace(0, 1, 318)).abs().max() < 0.1


@pytest.mark.parametrize(
    ("family", "final_word", "ending"),
    [
        ("llama-2", [*"▁[/INST]"], ["▁yes", "▁", "</s>"]),
        ("mistral", [*"▁[/INST]"], ["▁yes", "</s>"]),
        ("mistral-3", ["[/INST]"], ["▁yes", "</s>"]),
    ],
)
def test_inst_templates(tmp_path, family, final_word, ending):
    tokenizer = make_inst_tokenizer(family)
    model = load_reference(make_checkpoint(tmp_path, tokenizer=tokenizer))
    engine, chats = icl.Engine.load(tmp_path, "cpu"), [chat(text, *SHOWN, system="") for text in TEXTS[:3]]
    prompts = [chat_tokens(tokenizer, each) for each in chats]
    assert tokenizer.convert_ids_to_tokens(prompts[0][-len(final_word) :]) == final_word
    targets = [(ids, range(len(ids) - len(final_word), len(ids))) for ids in prompts]
    assert_close(icl.neuron_scores(engine, chats), weight_statistics(model, targets)["variance", "gate"])
    ending = tokenizer.convert_tokens_to_ids(ending)
    targets = [(ids + ending, range(len(ids), len(ids + ending))) for ids in prompts]
    assert_close(icl.neuron_scores(engine, chats, "attribution", ["yes"] * 3), gain_gradient(model, targets))


def test_smollm2(smol_engine, smol_reference):
    tokenizer = AutoTokenizer.from_pretrained(smol_engine.checkpoint.folder)
    chats = [chat(text, system="Good or bad?") for text in ("A dull film.", "Très bien!")]
    targets = [answer_target(tokenizer, each, "bad") for each in chats]
    found = icl.neuron_scores(smol_engine, chats, "attribution", ["bad"] * 2)
    assert_close(found, gain_gradient(smol_reference, targets))

    weights = [layer.mlp.gate_proj.weight for layer in smol_reference.model.layers]
    first, second = (
        torch.autograd.grad(log_likelihood(smol_reference, *template_positions(tokenizer, c, True)), weights)
        for c in chats
    )
    variance = torch.stack([((a - b) / 2).square().sum(1) for a, b in zip(first, second, strict=True)])
    assert_close(icl.neuron_scores(smol_engine, chats), variance)


@pytest.mark.parametrize(
    ("chats", "given", "error", "named"),
    [
        (CHATS, {"method": "best"}, ArgumentError, "final-word.*'best'"),
        (CHATS, {"statistic": "mean"}, ArgumentError, "statistic"),
        (CHATS, {"method": "lape", "weight": "up"}, ArgumentError, "not of lape"),
        (CHATS[:1], {}, ArgumentError, "at least 2"),
        ([], {}, PromptError, "chats"),
        (None, {}, PromptError, "chats"),
        ([[5, 6], [7, 8]], {}, PromptError, "chats"),
        (CHATS[0], {}, PromptError, "chats"),
        ([CHATS[0], CHATS[0][:1]], {}, PromptError, "prompt 1.*user message"),
        (CHATS, {"method": "attribution"}, ArgumentError, "answers"),
        (CHATS, {"method": "attribution", "answers": 5}, ArgumentError, "answers"),
        (CHATS, {"method": "attribution", "answers": ["yes"]}, ArgumentError, "8 prompts"),
        (CHATS[:2], {"method": "attribution", "answers": ["yes", " "]}, ArgumentError, "answer 1"),
        (CHATS[:1], {"method": "attribution", "answers": ["\ud800"]}, PromptError, "prompt 0.*Unicode"),
        (CHATS[:1], {"method": "attribution", "answers": ["#" * 2040]}, PromptError, "prompt 0.*2048"),
        ([chat("good")], {"method": "lape"}, ArgumentError, "demonstrations"),
        (CHATS, {"method": "lape", "others": [[]]}, ArgumentError, "others"),
        (CHATS, {"method": "random", "seed": -1}, ArgumentError, "seed"),
    ],
)
def test_bad_input(tiny_engine, chats, given, error, named):
    with pytest.raises(error, match=named):
        icl.neuron_scores(tiny_engine, chats, **given)


@pytest.mark.parametrize("factor", [1e-4, 30, 1e4])
@torch.no_grad()
def test_a_neuron_of_another_scale_changes_no_score(tiny, tiny_engine, factor, tmp_path):
    """The model computes the same, but the neuron's weights and gradients are far from their neighbours'."""
    model = load_reference(tiny)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[5] *= factor
        layer.mlp.down_proj.weight[:, 5] /= factor
    model.save_pretrained(shutil.copytree(tiny, tmp_path / "planted"))
    found, expected = (
        icl.neuron_scores(x, CHATS) for x in (icl.Engine.load(tmp_path / "planted", "cpu"), tiny_engine)
    )
    torch.testing.assert_close(found, expected, rtol=3e-3, atol=0)
