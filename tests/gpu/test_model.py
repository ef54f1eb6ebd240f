"""A whole small model through the Triton operations, against transformers in float32."""

import weakref

import pytest
import torch
from checkpoints import hooked, load_reference, make_checkpoint
from devices import error, interpreted_in
from oracle import branching_prompts, random_gains, random_tokens, reference_logits

import icl_engine as icl
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.runtime import memory

MISTRAL = {"model_type": "mistral", "sliding_window": 5, "head_dim": 16, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mistral"), **MISTRAL)


@pytest.fixture
def engine(target, folder):
    engine = target.engine(Checkpoint(folder))
    assert engine.backend == "cuda"
    engine.end_tokens = []
    return engine


def masks_for(engine, count, seed=0):
    return [icl.Mask(random_gains(engine.config, seed + i)) for i in range(count)]


def regret(reference, prompt, tokens, mask):
    """How far below transformers' best logit the tokens fall at worst, in standard deviations."""
    with torch.no_grad(), hooked(reference, mask and mask.gains):
        logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return ((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std()).max().item()


def check_greedy(target, engine, reference, prompts, masks, count):
    """The tokens are transformers' own, but for near ties."""
    made = [each.token_ids for each in engine.generate(prompts, count, masks)]
    assert {len(tokens) for tokens in made} == {count}
    worst = max(regret(reference, *each) for each in zip(prompts, made, masks, strict=True))
    assert worst < 4 * target.model_tolerance
    return made


def test_logits_under_mixed_masks(target, engine, folder, monkeypatch):
    stem, reference = random_tokens(7), load_reference(folder)
    prompts = branching_prompts() if target.on_gpu else [[*stem, 4, 5], [*stem[:6], 9], stem, [7], stem[:2]]
    masks = [*masks_for(engine, 1) * (len(prompts) - 2), None, *masks_for(engine, 1, 1)]
    monkeypatch.setattr(memory, "step_rows", lambda _: 50 if target.on_gpu else 7)
    engine.ops.fused_wins = {(2**n, True): n % 2 == 1 for n in range(7)}  # so that both forms run
    found = engine.next_token_logits(prompts, masks)
    expected = torch.cat(
        [reference_logits(reference, [p], m and m.gains) for p, m in zip(prompts, masks, strict=True)]
    )
    assert error(found, expected) < target.model_tolerance
    assert error(found, reference_logits(reference, prompts)) > 3 * target.model_tolerance


@interpreted_in("float32")
def test_generation_under_mixed_masks(target, engine, folder):
    stem, reference = random_tokens(4), load_reference(folder)
    prompts = branching_prompts() * 6 if target.on_gpu else [[*stem, 4], [*stem, 5, 6], [7]]
    first, second = masks_for(engine, 2)
    masks = [first, first, second] * (len(prompts) // 3)
    made = check_greedy(target, engine, reference, prompts, masks, 20 if target.on_gpu else 4)
    assert max(regret(reference, *each, None) for each in zip(prompts, made, strict=True)) > 0.8


class Rerun:
    """Stands in for the capture. As with a graph, a replay reads the same buffers and overwrites its output."""

    def restart(self):
        self.replays = []

    def capture(self, run):
        output, siblings = torch.zeros(0), self.replays

        def replay():
            assert all(alive() for alive in siblings), "a graph outlived the workspace that it shares"
            logits = run()
            return output.resize_as_(logits).copy_(logits)

        siblings.append(weakref.ref(replay))
        return replay


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1, num_key_value_heads=1)


@interpreted_in("float32")
def test_graphs_follow_new_masks_a_larger_table_and_a_larger_cache(target, shallow):
    engine, reference = target.engine(Checkpoint(shallow)), load_reference(shallow)
    decoder, engine.end_tokens = engine.decoder, []
    decoder.recorder = decoder.recorder or Rerun()

    def graphs_after(prompts, masks, count=2):
        decoder.forget()  # or kept prefixes would make the cache grow
        check_greedy(target, engine, reference, prompts, masks, count)
        return {key: id(graph) for key, graph in decoder.graphs.items()}

    three = [[5], [5, 6], [7]]
    masked = graphs_after(three, [*masks_for(engine, 2), None])
    assert graphs_after(three[:2], masks_for(engine, 2, seed=2)) == masked  # fewer rows, and other gains
    assert graphs_after(three, [None] * 3).keys() == {(8, True, False), (8, False, False)}
    assert graphs_after([[5]] * 5, masks_for(engine, 5, seed=4)).keys() == {
        (8, True, False)
    }  # the table grew
    assert graphs_after([[5 + i % 3] for i in range(9)], [None] * 9, 3).keys() == {
        (16, False, False)
    }  # the cache did


@interpreted_in("float32")
def test_padding_rows_write_to_the_spare_slot_alone(target, shallow):
    engine = target.engine(Checkpoint(shallow))
    engine.end_tokens = []
    engine.generate([[5, 6], [7]], 3)
    written = engine.decoder.cache.isfinite().all(-1).all(2)[0, 0].nonzero().flatten().tolist()
    assert written == [*range(3 + 2 * 2), engine.decoder.cache.shape[3] - 1]


@interpreted_in()
def test_rows_leave_the_batch_and_waves_follow_each_other(target, engine, folder, monkeypatch):
    monkeypatch.setattr(memory, "cache_slots", lambda _: 3000)
    engine.end_tokens, reference = list(range(0, engine.config.vocab, 5)), load_reference(folder)
    prompts, masks = [random_tokens(3 + i % 9, i) for i in range(300)], masks_for(engine, 150) * 2
    made = engine.generate(prompts, 12, masks)
    assert len({len(each.token_ids) for each in made}) > 6
    assert len(engine.decoder.graphs) > 2
    regrets = [
        regret(reference, p, c.token_ids, m)
        for p, c, m in zip(prompts, made, masks, strict=True)
        if c.token_ids
    ]
    assert max(regrets) < 4 * target.model_tolerance


@pytest.mark.gpu
def test_a_seed_gives_the_same_sample_as_on_the_cpu(folder):
    options = {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "seed": 3}
    on_gpu, on_cpu = (
        icl.Engine.load(folder, device, "float32", backend=backend).generate(
            branching_prompts(), 8, **options
        )
        for device, backend in (("cuda", "auto"), ("cpu", "reference"))
    )
    assert on_gpu == on_cpu
