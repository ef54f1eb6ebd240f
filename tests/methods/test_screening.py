"""A screened search against float32's: on a small model, and on tables of outcomes with errors of known size."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import random_tokens
from speakers import chat, make_speaker, sentences, skip_charts, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ArgumentError, ModelError, Notice
from icl_engine.methods.search import screening, screening_jobs
from icl_engine.methods.search.grid import check_screen
from icl_engine.methods.search.margins import Margins
from icl_engine.methods.search.matches import Matcher
from icl_engine.methods.search.screening import ScreenedTrials
from icl_engine.methods.search.screening_jobs import Choice, Rechecked, Screened
from icl_engine.methods.search.searches import SEARCHES
from icl_engine.methods.search.trials import Trials, run_trials
from icl_engine.model.step import indices
from icl_engine.runtime import memory
from icl_engine.runtime.runner import Runner
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.passes import Draft
from icl_engine.runtime.scheduling.tree import MaskedPrompt

CHATS = [chat(text) for text in sentences(60)]
ANSWERS = [("yes", "no", "é")[index % 3] for index in range(60)]
SCORES = torch.rand(3, 106, generator=torch.Generator().manual_seed(0))
GRID = SCORES, (0.05, 0.3, 0.5), (1.1, 1.6, 2.5)


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return make_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture(autouse=True)
def any_cpu(monkeypatch):
    """Screen in int8 whatever this CPU is fastest at."""
    monkeypatch.setattr(screening_jobs, "cheaper_types", lambda: {"int8": 0.1})


@pytest.mark.parametrize("layers", [None, [2]])  # with the second, masks share their first layers
@pytest.mark.parametrize("search", SEARCHES)
def test_the_cells_and_the_winner_are_float32s(speaker, search, layers):
    engine = icl.Engine.load(speaker, "cpu")
    plain, screened = (
        icl.grid_search(engine, CHATS, ANSWERS, *GRID, search, screen=screen, layers=layers)
        for screen in (False, True)
    )
    assert (screened.cells, screened.best, screened.trials) == (plain.cells, plain.best, plain.trials)
    assert plain.best and plain.rechecked == 0 < screened.rechecked < screened.trials / 2


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_an_engine_of_another_type_gets_float32s_cells_too(speaker, dtype):
    expected = icl.grid_search(icl.Engine.load(speaker, "cpu"), CHATS, ANSWERS, *GRID, "full").cells
    engine = icl.Engine.load(speaker, "cpu", dtype)
    before = engine.next_token_logits(CHATS[:2])
    assert icl.grid_search(engine, CHATS, ANSWERS, *GRID, "full", screen=True).cells == expected
    assert engine.next_token_logits(CHATS[:2]).equal(before)
    assert dtype != "int8" or icl.grid_search(engine, CHATS, ANSWERS, *GRID, "full").cells != expected


def test_only_a_race_on_the_compiled_backend_is_screened_by_default(speaker):
    def is_screened(search, backend="auto", **given):
        engine = icl.Engine.load(speaker, "cpu", backend=backend)
        grid = icl.grid_search(engine, CHATS[:16], ANSWERS[:16], *GRID, search, **given)
        assert engine.holds("int8") == grid.screened == (grid.rechecked > 0)
        return grid.screened

    assert is_screened("race") and is_screened("race", "reference", screen=True)
    assert not any([is_screened("exact"), is_screened("race", screen=False), is_screened("race", "torch")])


def test_weights_that_do_not_fit_are_not_loaded(speaker, monkeypatch, tmp_path):
    def race(dtype, screen=None):
        engine = icl.Engine.load(speaker, "cpu", dtype)
        grid = icl.grid_search(engine, CHATS[:9], ANSWERS[:9], *GRID, "race", screen=screen, out=tmp_path)
        return grid.rechecked > 0, [each for each in ("float32", "int8") if engine.holds(each)]

    assert race("float32") == (True, ["float32", "int8"])  # that there was room is not remembered
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 0)
    assert race("float32") == race("float32", True) == (False, ["float32"])
    with pytest.warns(Notice, match="not screened"):
        assert race("int8") == (False, ["int8"])
    with pytest.raises(ModelError, match="float32 too"):
        race("int8", True)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/jobs/7", "jobs/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/a", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_a_containers_limit_counts(line, file, tmp_path):
    for name, text in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "max")):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text(f"{text}\n")
    assert memory.free_host_bytes(tmp_path) > 2**20
    path.write_text(f"{2**20}\n")
    assert memory.free_host_bytes(tmp_path) < 2**20


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_another_backends_weights_are_no_draft(speaker, backend, monkeypatch):
    monkeypatch.setattr(screening_jobs, "cheaper_types", lambda: {"bfloat16": 0.1})
    work = CHATS[:20], ANSWERS[:20], *GRID, "full"
    found = icl.grid_search(icl.Engine.load(speaker, "cpu", "bfloat16", backend=backend), *work, screen=True)
    assert found.cells == icl.grid_search(icl.Engine.load(speaker, "cpu"), *work).cells


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_that_begins_another_hides_no_error(speaker, seed):
    engine = icl.Engine.load(speaker, "cpu")
    colon = engine.tokenizer.source.convert_tokens_to_ids(":")
    prompts = [[*random_tokens(25, 1000 * seed + index), colon] for index in range(200)]
    prompts[1], prompts[2] = [*prompts[0], 7, colon], [colon]
    work = engine, prompts, ["y"] * 200, SCORES, (0.3, 0.5), (2.0, 2.5), "full"
    plain, screened = (icl.grid_search(*work, screen=screen, max_new_tokens=1) for screen in (False, True))
    assert screened.cells == plain.cells and plain.best and 0 < screened.rechecked < screened.trials


def test_bad_requests_are_named():
    with pytest.raises(ArgumentError, match="only on a CPU"):
        check_screen(True, SimpleNamespace(on_gpu=True))
    with pytest.raises(ArgumentError, match="screen must be"):
        check_screen("yes", SimpleNamespace(on_gpu=False))


def test_a_stored_search_computes_nothing_again(speaker, tmp_path):
    first, second = (icl.Engine.load(speaker, "cpu") for _ in range(2))
    grids = [icl.grid_search(x, CHATS, ANSWERS, *GRID, "race", out=tmp_path) for x in (first, second)]
    assert grids[0] == grids[1] and grids[0].rechecked
    assert not second.decoder.rows_computed and not second.holds("int8")


def test_the_flags_and_the_record(speaker, tmp_path, monkeypatch, capsys):
    skip_charts(monkeypatch)
    monkeypatch.chdir(write_task(tmp_path).parent)
    line = f"amplify films.yaml --model {speaker} --device cpu --method attribution --shots 2 --reading free --json"
    runs = []
    for flags in ("--screen", "--search race --no-screen", ""):
        assert main(f"{line} --ps 0.1,0.5 --alphas 1.2,2 {flags}".split()) == 0
        runs.append(json.loads(capsys.readouterr().out))
    screened, raced, plain = (run["masks"][0]["grid"] for run in runs)
    assert screened.pop("rechecked") > 0 and screened == plain and "rechecked" not in raced
    assert runs[0]["results"] == runs[2]["results"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_draft_computes_only_the_middle_of_each_prompt(tiny, tiny_engine, nested):
    """The draft is the model itself, so any row that is computed too early shows."""
    prompts = [[5, 6, 7, 8, *random_tokens(length, length)] for length in (1, 4, 9, 600)]
    prompts += [prompts[2][:-3]] * nested
    gains = [torch.cat([torch.ones(2, 106), torch.full((1, 106), gain)]) for gain in (1.0, 2.0)]
    masked = [MaskedPrompt(row, indices(tokens)) for row in range(2) for tokens in prompts]
    draft, positions = icl.Engine.load(tiny, "cpu").decoder.model, set()
    prepare = draft.prepare
    draft.prepare = lambda step: positions.update(step.positions.tolist()) or prepare(step)
    for given in (masked, masked[: len(prompts)]):
        steps = {None: [], Draft(draft, 3): []}
        for each, logits in steps.items():
            with tiny_engine.computing() as decoder:
                note = lambda _, new, logits=logits: logits.append(new)  # noqa: E731
                decoder.generate(given, gains, Decoding(3), lambda *_: True, on_logits=note, draft=each)
        torch.testing.assert_close(*map(torch.cat, steps.values()), atol=1e-4, rtol=1e-4)
    assert positions == (set() if nested else set(range(3, 603)))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([["m", "N", "x"]], (False, 2)),  # nothing is known beyond the last token
        ([["m", "y", "N"]], (False, 1)),
        ([["yes", "N", "m"], ["<|im_end|>", "x", "z"]], (True, 1)),
        ([["y", "x", "z"], ["x", "z", "e"]], (False, 2)),
        ([["y", "Y", "z"], ["x", "z", "e"]], (False, 1)),  # where that would lead is not known
    ],
)
def test_the_lead_is_the_gap_to_a_token_that_could_change_the_outcome(tiny_engine, steps, expected):
    ids = tiny_engine.tokenizer.source.convert_tokens_to_ids
    steps = [[ids("Ġyes" if token == "yes" else token) for token in step] for step in steps]
    matcher = Matcher(tiny_engine, [MaskedPrompt(0, indices([5]))], [("yes",)], Decoding())
    choices = [Choice(step, [0, 1, 2]) for step in steps]
    assert screening_jobs._screened(matcher, 0, [step[0] for step in steps], choices)[:2] == expected


def test_a_margin_follows_its_own_masks_errors():
    margins = Margins(8, 4)
    for _ in range(200):
        margins.add(0, [[0.1, -0.1], [0.0, 0.0]])
        margins.add(1, [[1.0, -1.0]])
    assert margins.by_cell()[:2] == pytest.approx([0.87, 5], rel=0.02) and np.isnan(margins.by_cell()[3])
    margins.add(3, [[1e-5, 0.0]])  # a trial that was not rounded
    assert np.isnan(margins.by_cell()[3])
    margins.add(0, [[3.0, 0.0]])
    assert margins.by_cell()[0] == 3


class Tabled(Runner):
    """Answers jobs from tables [cells, prompts]. A trial is right where its gap is above 0."""

    def __init__(self, gaps, errors, seen=None):
        self.on_gpu, self.gaps, self.errors, self.types = False, gaps, errors, []
        self.seen = errors if seen is None else seen  # the errors that a recheck measures

    def map(self, jobs):
        for job in jobs:
            _, trials, _, *rest = job.arguments
            pairs = [(trial.cell, int(trial.prompt[-1])) for trial in trials]
            if job.function is run_trials:
                yield [self.gaps[pair] > 0 for pair in pairs]
            elif job.function is screening.screen_trials:
                self.types += [(cell, rest[0]) for cell, _ in pairs]
                rounded = self.gaps + self.errors * screening.RELATIVE_ERRORS[rest[0]]
                choices = [Choice([0], [screening.RELATIVE_ERRORS[rest[0]]])]
                yield [Screened(rounded[pair] > 0, abs(rounded[pair]), choices) for pair in pairs]
            else:
                sizes = [own[0].gaps[0] if own else 0 for own in rest[0]]
                yield [
                    Rechecked(self.gaps[pair] > 0, [[size * self.seen[pair]] * 3])
                    for pair, size in zip(pairs, sizes, strict=True)
                ]


def searched(runner, search, times=None, prefix=2):
    cells, count = runner.gaps.shape
    prompts = [indices([0] * prefix + [index] * 40) for index in range(count)]
    work = runner, prompts, [("a",)] * count, None, range(cells), 4, Decoding()
    trials = ScreenedTrials(*work, times) if times else Trials(*work)
    trials.search(SEARCHES[search])
    return trials


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("seed", range(4))
def test_errors_that_grow_with_the_gain_change_no_outcome(search, seed):
    random = np.random.default_rng(seed)
    gaps = 3 * random.normal(size=(12, 150)) + random.normal(size=(12, 1))
    errors = random.normal(size=gaps.shape) * np.tile([0.02, 0.05, 0.1, 0.3], 3)[:, None]
    screened, plain = (searched(Tabled(gaps, errors), search, times) for times in ({"int8": 0.3}, None))
    assert ((gaps > 0) != (gaps + errors > 0)).sum() > 10 and (screened.outcomes == plain.outcomes).all()
    assert 0 < screened.rechecked < (screened.outcomes >= 0).sum() / 2


@pytest.mark.parametrize("search", ["full", "exact"])
def test_an_audit_that_disagrees_widens_the_margin_and_the_search_starts_again(search):
    """The errors that are measured are a tenth of those that decide, so only the audits can show them."""
    random = np.random.default_rng(0)
    gaps, errors = random.normal(size=(16, 600)), 0.3 * random.choice([-1, 1], (16, 600))
    screened, plain = (searched(Tabled(gaps, errors, errors / 10), search, x) for x in ({"int8": 0.01}, None))
    assert screened.margins["int8"].deviations > 5 and (screened.outcomes == plain.outcomes).all()


def test_each_mask_moves_to_the_type_that_is_fastest_for_it():
    random = np.random.default_rng(0)
    gaps = 3 * random.normal(size=(16, 400))
    runner = Tabled(gaps, random.normal(size=gaps.shape) * np.repeat([0.01, 0.01, 0.5, 0.5], 4)[:, None])
    assert (searched(runner, "full", {"int8": 0.33, "bfloat16": 0.55}).outcomes == (gaps > 0)).all()
    assert (0, "bfloat16") not in runner.types and runner.types.count(
        (15, "bfloat16")
    ) == 400 - screening.OPENING


def test_nothing_is_screened_where_the_prefix_would_cost_more_than_that_saves():
    runner = Tabled(np.ones((4, 3)), np.zeros((4, 3)))
    assert searched(runner, "full", {"int8": 0.33}, prefix=1000).outcomes.all() and not runner.types
