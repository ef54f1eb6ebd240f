"""`retrieval-reused`, `clustered` and `selected` in runs, studies and predictions; and jobs with long prefixes."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from families import make_family
from scripted import Scripted, gold, numbered_task
from speakers import sentences, write_task

import icl_engine as icl
from icl_engine.choices import PLACEMENTS
from icl_engine.cli.main import main
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.execution.local import session as local
from icl_engine.execution.local.reusing import ReusedTokens
from icl_engine.execution.opening import open_session
from icl_engine.execution.session import fits
from icl_engine.execution.store import open_store
from icl_engine.experiments.compare.selection import CANDIDATES, SetRace
from icl_engine.report.terminal import results_text
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.demonstrations.similarity import in_blocks
from icl_engine.tasks.task import text_key
from icl_engine.tasks.wording import Wording

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("no_charts", "own_calibrations", "hashed_embeddings"),
]
TASK = numbered_task(("yes", "no"), train=14, test=40)
ONE_RUN = {"settings": "icl", "baseline": "icl", "seeds": 0, "placement": "turns", "max_new_tokens": 2}


def rows_for(engine, task, **options):
    engine.forget()
    before = engine.decoder.rows_computed
    run = icl.compare(engine, task, **ONE_RUN | options)
    return engine.decoder.rows_computed - before, run


def with_copies(task):
    return replace(task, train=(*task.train, *(replace(x, text=x.text.upper()) for x in task.train[:5])))


@pytest.mark.parametrize("choice", ["retrieval-reused", "clustered", "selected"])
@pytest.mark.parametrize("shots", [1, 4, 17])
def test_a_query_gets_its_shots_and_never_a_copy_of_itself(choice, shots):
    task = with_copies(TASK)
    for query in task.train:
        plan = Selector(task, shots, 0, choice).plan([query])
        assert len(set(plan.shown[0])) == shots and text_key(query) not in map(text_key, plan.examples)


def test_a_reused_row_is_retrievals_and_is_encoded_after_its_nearest():
    plan, exact = (Selector(TASK, 3, 0, x).plan(TASK.test) for x in ("retrieval-reused", "retrieval"))
    assert plan.shown == exact.shown and exact.contexts is None
    for shown, contexts in zip(plan.shown, plan.contexts, strict=True):
        assert contexts == Selector(TASK, 2, 0, "retrieval").plan(shown).shown


def test_contexts_follow_their_rows_order_and_have_wrong_labels_too():
    plain = Selector(TASK, 3, 0, "retrieval-reused")
    before, after = (
        plain.plan(TASK.test[:1]),
        replace(plain, order=1, relabelling="wrong-labels").plan(TASK.test[:1]),
    )
    texts = [
        {x.text: [y.text for y in own] for x, own in zip(p.shown[0], p.contexts[0], strict=True)}
        for p in (before, after)
    ]
    assert texts[0] == texts[1] and list(texts[0]) != list(texts[1])
    assert all(x.answers[0] != gold(TASK, x.text) for x in after.examples)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    "template", [None, "{input} -> {answer}\n", "B: {hypothesis} A: {premise} It is {answer}."]
)
@pytest.mark.parametrize("name", ["tiny_engine", "smol_engine"])
def test_every_demonstration_is_found_in_every_form(request, name, placement, template):
    engine, texts = (
        request.getfixturevalue(name),
        ["1 or 2", "the end.", '"Quoted"', "é <|im_end|>", "a\n\nb", "Yes"],
    )
    task = replace(
        TASK, train=tuple(icl.Example(text, "yes") for text in texts), test=(icl.Example("QUERY", "no"),)
    )
    if template and "premise" in template:
        pairs = [
            [replace(x, text=f"Premise: {x.text}\nHypothesis: {x.text}") for x in rows]
            for rows in (task.train, task.test)
        ]
        task = replace(
            task, input_names=("Premise", "Hypothesis"), train=tuple(pairs[0]), test=tuple(pairs[1])
        )
    condition = Condition(
        "", PromptFormat(Wording(task, template), placement), Selector(task, 6, 0, "retrieval-reused")
    )
    (ask,) = condition.asks(task.test, None)
    tokens = engine.tokens_of(ask.prompt)
    pieces = list(ReusedTokens(engine).within(tokens, ask.reuse))
    found = [engine.tokenizer.decode(tokens[x.position : x.position + x.length].tolist()) for x in pieces]
    for piece, text, example in zip(pieces, found, condition.selector.plan(task.test).shown[0], strict=True):
        assert example.text.rpartition(": ")[2] in text and "yes" in text and "QUERY" not in text
        assert (
            piece.source_tokens[piece.start :][: piece.length] == tokens[piece.position :][: piece.length]
        ).all()


def test_reuse_computes_far_fewer_rows_and_is_named_an_approximation(tiny_engine, tmp_path):
    task = replace(TASK, test=numbered_task(("yes", "no"), train=14, test=150).test)
    exact_rows, exact = rows_for(tiny_engine, task, demos="retrieval", shots=8, reading="ranked")
    rows, run = rows_for(tiny_engine, task, demos="retrieval-reused", shots=8, reading="ranked", out=tmp_path)
    assert rows < exact_rows / 4 and run.responses[0]["ranked"] != exact.responses[0]["ranked"]
    assert run.results[0]["is_approximate"] and "is_approximate" not in exact.results[0]
    assert "approximation" in " ".join(json.loads((tmp_path / "results.json").read_text())["notes"])
    assert "(approximate)" in results_text(run.record)
    # The store and the engine, which both hold the approximation, serve none of it to exact retrieval.
    again = icl.compare(
        tiny_engine, task, demos="retrieval", shots=8, reading="ranked", out=tmp_path, **ONE_RUN
    )
    assert [x["ranked"] for x in again.responses] == [x["ranked"] for x in exact.responses]


def test_a_run_says_where_reuse_cannot_pay(tiny_engine):
    def notes(test):
        return " ".join(icl.compare(tiny_engine, TASK, demos="retrieval-reused", test=test, **ONE_RUN).notes)

    assert "would be faster" in notes(2) and "would be faster" not in notes(40)


def test_a_query_among_the_training_rows_learns_nothing_from_its_own_label(tiny_engine):
    def ranked(label):
        task = replace(
            TASK, train=(replace(TASK.train[0], answers=(label,)), *TASK.train[1:]), test=TASK.train[:6]
        )
        run = icl.compare(tiny_engine, task, demos="retrieval-reused", shots=8, reading="ranked", **ONE_RUN)
        return [x["ranked"]["probabilities"] for x in run.responses]

    before, after = ranked("yes"), ranked("no")
    assert before[0] == after[0] and before[1:] != after[1:]


def test_a_row_whose_context_is_too_long_is_computed_in_the_prompt(tmp_path):
    engine = icl.Engine.load(make_family(tmp_path, "olmo2", max_position_embeddings=70), "cpu")
    runs = [
        icl.compare(engine, TASK, demos=x, shots=1, reading="ranked", **ONE_RUN)
        for x in ("retrieval", "retrieval-reused")
    ]
    assert [x["ranked"] for x in runs[0].responses] == [x["ranked"] for x in runs[1].responses]


def test_reuse_is_refused_by_name_before_any_work(tiny_engine, tmp_path):
    remote, long_rope = Scripted(), icl.Engine.load(make_family(tmp_path, "phi3"), "cpu")
    for model, cause in ((remote, "API"), (long_rope, "LongRoPE")):
        with pytest.raises(icl.Error, match=f"retrieval-reused.*{cause}"):
            icl.compare(model, TASK, demos=["random", "retrieval-reused"], rewriter=model)
    with pytest.raises(icl.Error, match=r"retrieval-reused.*API"):
        icl.compare(tiny_engine, TASK, demos="retrieval-reused", **ONE_RUN).predict(["a"], model=remote)
    assert not remote.prompts and not long_rope.decoder.rows_computed


@pytest.mark.parametrize("count", [4, 13, 24, 61])
def test_blocks_are_full_and_hold_every_row(count):
    for vectors in (np.random.default_rng(0).normal(size=(count, 5)), np.ones((count, 5))):
        blocks = in_blocks(vectors, 4)
        assert {len(set(block)) for block in blocks} == {4} and len(blocks) == -(-count // 4)
        assert {row for block in blocks for row in block} == set(range(count))


def test_blocks_are_the_groups_that_the_rows_form():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(7), 5))
    vectors = np.eye(7)[groups] + np.random.default_rng(1).normal(size=(35, 7)) / 30
    assert all(len(set(groups[list(block)])) == 1 for block in in_blocks(vectors, 5))


def test_a_query_gets_the_block_with_most_of_its_nearest(tiny_engine):
    task = replace(TASK, train=TASK.train[:12])
    shown, nearest = (Selector(task, 4, 0, x).plan(task.test).shown for x in ("clustered", "retrieval"))
    blocks = set(shown)
    assert len(blocks) == 3 and len({x for block in blocks for x in block}) == 12
    for own, near in zip(shown, nearest, strict=True):
        assert len({*own} & {*near}) == max(len({*block} & {*near}) for block in blocks)
    assert (
        rows_for(tiny_engine, task, demos="clustered", shots=4)[0]
        < rows_for(tiny_engine, task, demos="retrieval", shots=4)[0] / 2
    )


def helped_by(row, task):
    """A model that is right only where the prompt shows that row."""
    return Scripted(lambda text: gold(task, text) if f"row {row}." in text.rpartition("row ")[0] else "maybe")


def test_the_race_finds_the_set_that_helps_on_training_rows_alone():
    task = numbered_task(("yes", "no"), train=30, test=6)
    model = helped_by(3, task)
    run = icl.compare(
        model, task, demos=["random", "selected"], shots=4, seeds=[0, 1], settings=["icl", "wrong-labels"]
    )
    accuracy = {row["condition"]: row["accuracy"] for row in run.results}
    assert (
        accuracy["icl selected 4-shot"]
        == accuracy["wrong-labels selected 4-shot"]
        == 1
        > accuracy["icl random 4-shot"]
    )
    queries = Counter(int(text.rpartition("row ")[2].partition(".")[0]) for text in model.prompts)
    assert queries[30] <= 9 and sum(queries.values()) < CANDIDATES * 30
    assert "row 3." in str(run.prompt("new", "icl selected 4-shot"))


def test_a_race_needs_a_row_to_spare_and_leaves_out_what_is_too_long(tmp_path):
    with pytest.raises(icl.Error, match="selected demonstrations are chosen"):
        icl.compare(Scripted(), TASK, demos="selected", shots=14)
    copies = replace(TASK, train=(*TASK.train[:3], *TASK.train[3:4] * 5))
    assert icl.compare(Scripted(), copies, demos="selected", shots=4, seeds=0).results
    engine = icl.Engine.load(make_family(tmp_path, "olmo2", max_position_embeddings=120), "cpu")
    task = replace(TASK, train=(*TASK.train[:6], icl.Example("1" * 200, "yes")))
    assert "111" not in str(icl.compare(engine, task, demos="selected", shots=2, **ONE_RUN).prompt("new"))


def test_a_set_that_leaves_room_only_for_short_rows_does_not_start(tmp_path):
    engine = icl.Engine.load(make_family(tmp_path, "olmo2", max_position_embeddings=120), "cpu")
    task = replace(TASK, train=(*TASK.train, *(icl.Example(digit * 40, "yes") for digit in "123")))
    condition = Condition("", PromptFormat(Wording(task), "turns"), Selector(task, 2, 0, "selected"))
    with open_store(None) as store, open_session(engine, store) as session:
        started = SetRace(session, condition, task.train).candidates
        assert 4 < len(started) < CANDIDATES
        assert all(fits(session, ask) for each in started for ask in each.asks(task.train[-1:], None))


@pytest.mark.parametrize("choice", ["retrieval-reused", "clustered", "selected"])
def test_a_stored_run_predicts_what_it_recorded_and_only_one_set_can_be_exported(
    engine, tmp_path, choice, capsys
):
    task, out = icl.load_task(write_task(tmp_path, train=20, test=6)), tmp_path / "run"
    options = ONE_RUN | {"reading": ["free", "ranked"], "out": out}
    ranked = [
        x["ranked"]["label"] for x in icl.compare(engine, task, demos=choice, shots=3, **options).responses
    ]
    assert [x.label for x in icl.load_run(out).predict([x.text for x in task.test], choice)] == ranked
    status = main(["export", str(out), "--condition", choice, "--out", str(tmp_path / "exported")])
    assert (status == 0) == (choice == "selected") != ("holds one prompt" in capsys.readouterr().err)


def test_a_study_counts_the_race_and_runs_all_three(engine, tmp_path, capsys):
    task, study = write_task(tmp_path, train=20, test=4), tmp_path / "study.yaml"

    def run(demos, *flags):
        content = {
            "tasks": [str(task)],
            "models": [engine.name],
            "decompose": ONE_RUN | {"demos": demos, "shots": 2},
        }
        study.write_text(
            json.dumps(content | {"decompose": content["decompose"] | {"baseline": "zero-shot"}})
        )
        assert main(["run", str(study), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert run(["selected"], "--dry-run")["total"]["prompts"] > CANDIDATES * 5
    data = run(["retrieval-reused", "clustered", "selected"], "--out", str(tmp_path / "out"))
    assert [row.get("is_approximate") for row in data["summary"]] == [None, True, None, None]


def test_a_prefix_longer_than_a_job_is_computed_once_and_its_queries_run_together(tiny_engine, monkeypatch):
    task, jobs, complete = replace(TASK, instruction=" ".join(sentences(12))), [], local.complete
    whole, _ = rows_for(tiny_engine, task, shots=5)
    monkeypatch.setattr(local, "JOB_ROWS", 150)
    monkeypatch.setattr(local, "complete", lambda *given: jobs.append(given[1]) or complete(*given))
    assert rows_for(tiny_engine, task, shots=5)[0] == whole
    assert len(jobs[0][0].tokens) > 150 and 1 < len(jobs) < 10


def test_nested_sets_and_later_predictions_compute_no_prefix_again(tiny_engine):
    task = replace(TASK, test=TASK.test[:1])
    nested, run = rows_for(
        tiny_engine, task, shots=[1, 2, 5, 10], baseline="icl random 1-shot", max_new_tokens=1
    )
    longest, query = (
        len(tiny_engine.tokens_of(run.prompt("row 14.", f"icl random {k}-shot"))) for k in (10, 1)
    )
    assert nested < longest + 3 * query / 2
    run.predict(["a"], "icl random 10-shot", model=tiny_engine)
    before = tiny_engine.decoder.rows_computed
    run.predict(["b"], "icl random 10-shot", model=tiny_engine)
    assert tiny_engine.decoder.rows_computed - before < query
