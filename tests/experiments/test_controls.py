"""`random-labels`, the readings `contextual` and `channel`, and `vote`, each against a plain computation."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import load_reference, make_checkpoint
from oracle import random_gains, reference_logprobs
from scripted import Scripted, numbered_task
from speakers import chat, chat_tokens, reference_responses, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.execution.remote.replies import Reply
from icl_engine.report.page import write_report
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.wording import Wording

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("no_charts", "own_calibrations", "hashed_embeddings"),
]
LABELS = ("1", "2", "3")  # each has one spelling
TASK = numbered_task(LABELS, train=12, test=4)
ONE_RUN = {"settings": "icl", "baseline": "icl", "shots": 2, "seeds": 0, "max_new_tokens": 3}


def shown_to(task, demos="random", shots=2, **fields):
    return Selector(task, shots, 0, demos, Retriever(), **fields).plan(task.test).shown


def turns(query, shown):
    return chat(query, *(text for x in shown for text in (x.text, x.answers[0])))


def found(run, reading):
    return torch.tensor([list(x[reading]["probabilities"].values()) for x in run.responses]).double()


def assert_close(run, reading, scores):
    assert (found(run, reading).log() - torch.tensor(scores).double().log_softmax(1)).abs().max() < 2e-3
    words = list(run.responses[0][reading]["probabilities"])
    assert [x[reading]["label"] for x in run.responses] == [words[i] for i in np.argmax(scores, 1)]


@pytest.fixture
def logprob(tiny_engine, tiny_reference):
    """Of a text after a chat or a string, by transformers."""
    tokenizer = tiny_engine.tokenizer.source

    def of(prompt, text, gains=None):
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else chat_tokens(tokenizer, prompt)
        return reference_logprobs(tiny_reference, ids, tokenizer.encode(text), gains)[0].sum().item()

    return of


def test_random_labels_are_drawn_evenly_and_may_be_the_right_ones():
    task = numbered_task(LABELS, train=900, test=2)
    first, second = shown_to(task, shots=900, relabelling="random-labels")
    pairs = Counter((task.labels[int(x.text[4:-1]) % 3], x.answers[0]) for x in first)
    assert first == second and len(pairs) == 9 and all(70 < count < 130 for count in pairs.values())
    assert [x.text for x in first] == [x.text for x in shown_to(task, shots=900)[0]]


def test_random_labels_are_answered_as_transformers_does_and_predict_keeps_them(engine):
    task = replace(numbered_task(("yes", "no"), train=12, test=6), limit_is_fixed=True, max_new_tokens=5)
    run = icl.compare(engine, task, settings="random-labels", shots=6, seeds=[0, 1], placement="turns")
    shown = shown_to(task, shots=6, relabelling="random-labels")
    assert shown != shown_to(task, shots=6)
    prompts = [turns(x.text, own) for x, own in zip(task.test, shown, strict=True)]
    expected = reference_responses(load_reference(engine.name), engine.tokenizer.source, prompts, count=5)
    name = "random-labels random 6-shot"
    assert [x["response"] for x in run.responses if (x["condition"], x["seed"]) == (name, 0)] == expected
    assert run.prompt(task.test[0].text, name) == prompts[0] and run.record.row(name).draws == 2


@pytest.mark.parametrize("demos", ["random", "retrieval"])
def test_contextual_divides_by_the_content_free_inputs_mean(tiny_engine, logprob, demos):
    def shares(text, shown):
        return torch.tensor([logprob(turns(text, shown), f"{x}<|im_end|>") for x in LABELS]).softmax(0)

    expected = [
        (shares(x.text, own) / sum(shares(blank, own) for blank in ("N/A", "[MASK]", ""))).log().tolist()
        for x, own in zip(TASK.test, shown_to(TASK, demos), strict=True)
    ]
    run = icl.compare(tiny_engine, TASK, demos=demos, reading="contextual", placement="turns", **ONE_RUN)
    assert_close(run, "contextual", expected)


def test_contextual_blanks_every_input():
    rows = [icl.Example(f"A: a{i}\nB: b{i}", "1") for i in range(3)]
    task = replace(TASK, train=rows[:2], test=rows[2:], input_names=("A", "B"))
    format = PromptFormat(Wording(task, "{a}? {b}: {answer}"), "plain")
    asks = Condition("", format, Selector(task), readings=("contextual",)).asks(task.test, None)
    assert [x.prompt.rpartition("\n")[2] for x in asks] == ["a2? b2:", "N/A? N/A:", "[MASK]? [MASK]:", "? :"]


PAIRS = replace(
    TASK,
    train=[replace(x, text=f"A: {x.text}\nB: b") for x in TASK.train],
    test=[replace(x, text=f"A: {x.text}\nB: b") for x in TASK.test],
    input_names=("A", "B"),
)


@pytest.mark.parametrize(
    ("task", "template", "before", "text"),
    [
        (TASK, None, "Label: {}\nText:", lambda x: f" {x}"),
        (TASK, "{input} It was {answer}.", "It was {}.", lambda x: f" {x}"),
        (TASK, 'Film {{x}}: "{input}"\nIs: {answer}', 'Is: {}\nFilm {{x}}: "', lambda x: f'{x}"'),
        (TASK, "{input}={answer}", "{}", lambda x: f" {x}="),
        (PAIRS, None, "Label: {}\n", lambda x: x),
        (PAIRS, "{a} so {b}? {answer}", "{}", lambda x: f" {x[3:-5]} so b?"),
    ],
)
def test_channel_scores_the_text_after_each_label(tiny_engine, logprob, task, template, before, text):
    def prompt(label, shown):
        solved = [before.format(x.answers[0]) + text(x.text) for x in shown]
        return "\n\n".join([task.instruction, *solved, before.format(label)])

    expected = [
        [logprob(prompt(label, own), text(x.text)) for label in LABELS]
        for x, own in zip(task.test, shown_to(task), strict=True)
    ]
    run = icl.compare(tiny_engine, task, reading="channel", placement="plain", template=template, **ONE_RUN)
    assert_close(run, "channel", expected)


def test_channel_in_a_chat_under_a_mask_and_other_label_words(tiny_engine, logprob):
    gains, words = random_gains(tiny_engine.config), dict(zip(LABELS, ("good", "bad", "no"), strict=True))

    def expected(gains):
        return [
            [
                logprob(chat(word, *(t for y in own for t in (words[y.answers[0]], y.text))), x.text, gains)
                for word in words.values()
            ]
            for x, own in zip(TASK.test, shown_to(TASK, "retrieval"), strict=True)
        ]

    options = {"demos": "retrieval", "label_words": words, "masks": {"m": icl.Mask(gains)}}
    run = icl.compare(tiny_engine, TASK, reading=["free", "channel"], **ONE_RUN | options)
    assert_close(run, "channel", expected(None) + expected(gains))
    assert np.abs(np.diff(expected(None)) - np.diff(expected(gains))).max() > 0.05


def test_channel_computes_what_its_prompts_share_once(tiny_engine):
    def rows(task):
        tiny_engine.forget()
        before = tiny_engine.decoder.rows_computed
        icl.compare(tiny_engine, task, reading="channel", placement="turns", **ONE_RUN)
        return tiny_engine.decoder.rows_computed - before

    task = numbered_task(LABELS, train=12, test=20)
    most = len(LABELS) * sum(tiny_engine.tokenizer.count(x.text) for x in task.test[1:])
    assert 0 < rows(task) - rows(replace(task, test=task.test[:1])) <= most


@pytest.mark.parametrize("labels", [LABELS, tuple(f"class {i}" for i in range(17))], ids=["few", "many"])
@pytest.mark.parametrize("demos", ["random", "retrieval-reused"])
def test_a_reading_is_the_same_beside_the_others_and_in_predict(tiny_engine, labels, demos):
    task, options = numbered_task(labels, 20, 3), ONE_RUN | {"demos": demos, "placement": "turns"}
    every = icl.compare(tiny_engine, task, reading=["free", "calibrated", "contextual", "channel"], **options)
    for reading in ("calibrated", "contextual", "channel"):
        alone = icl.compare(tiny_engine, task, reading=reading, **options)
        assert (found(alone, reading) - found(every, reading)).abs().max() < 0.011
        name = f"icl {demos} 2-shot, {reading}"
        table = every.probabilities([x.text for x in task.test], name, confidence=False, model=tiny_engine)
        assert np.abs(table.to_numpy() - found(every, reading).numpy()).max() < 0.011
    (first,) = every.predict([task.test[0].text], name, model=tiny_engine)
    assert first.label == every.responses[0]["channel"]["label"] and 0 < first.confidence < 1
    with pytest.raises(icl.Error, match="a prompt for each label"):
        every.prompt("a text", name)


def test_a_text_too_long_for_the_channel_is_named_in_a_run_and_left_out_by_predict(tmp_path):
    engine = icl.Engine.load(make_checkpoint(tmp_path, max_position_embeddings=60), "cpu")
    options, long = {"settings": "zero-shot", "reading": "channel", "placement": "turns"}, "x y " * 40
    with pytest.raises(icl.Error, match=r"test example 0 .*context is 60"):
        icl.compare(engine, replace(TASK, test=[icl.Example(long, "1")]), **options)
    run = icl.compare(engine, TASK, **options)
    texts = [TASK.test[0].text, long, TASK.test[1].text]
    labels = [x.label for x in run.predict(texts, confidence=False, model=engine)]
    assert labels == [run.responses[0]["channel"]["label"], None, run.responses[1]["channel"]["label"]]


def test_selected_demonstrations_are_raced_in_the_channel(tiny_engine):
    task = numbered_task(LABELS, train=5, test=2)
    run = icl.compare(tiny_engine, task, demos="selected", reading="channel", placement="turns", **ONE_RUN)
    assert run.record.rows[0].name == "icl selected 2-shot, channel" and run.record.rows[0].n == 2


def test_amplify_keeps_its_three_readings(tiny_engine):
    with pytest.raises(icl.Error, match="channel"):
        icl.amplify(tiny_engine, TASK, reading="channel")


class TestVote:
    TASK = numbered_task(LABELS, train=24, test=30)

    def votes(self, shown):
        """Whether each vote is right, by the cosines themselves."""
        right = []
        for query, own in zip(self.TASK.test, shown, strict=True):
            vectors = Retriever().embed([query.text, *(x.text for x in own)])
            labels = [own[at].answers[0] for at in np.argsort(-vectors[1:] @ vectors[0])]
            right.append(max(labels, key=labels.count) in query.answers)
        return np.array(right)

    @pytest.mark.parametrize("demos", ["retrieval", "clustered", "diverse", "hetero-retrieval"])
    def test_it_is_the_commonest_label_and_the_nearest_breaks_a_tie(self, demos):
        options = {"demos": [demos, "random"], "shots": 4, "seeds": 0, "orders": 2, "label_words": "flipped"}
        zero_shot, row, drawn = icl.compare(Scripted(lambda _: "1"), self.TASK, **options).record.rows
        expected = self.votes(shown_to(self.TASK, demos, 4)).mean()
        assert row.vote == pytest.approx(expected) and row.vote_interval[0] <= row.vote < row.vote_interval[1]
        assert row.versus_vote.gain == pytest.approx(row.accuracy - expected)
        assert zero_shot.vote is drawn.vote is None and (expected == 0) == demos.startswith("hetero")

    def test_a_model_that_copies_one_demonstration_scores_its_vote(self):
        def copy(prompt):
            return prompt.rpartition("Label: ")[2][:1] if "Label: " in prompt else "?"

        options = {"settings": ["icl", "random-labels"], "demos": ["bm25", "retrieval"], "shots": 1}
        _, *rows = icl.compare(Scripted(copy), self.TASK, seeds=[0, 1], **options).record.rows
        assert [x.vote for x in rows] == pytest.approx([x.accuracy for x in rows]) and len(rows) == 4
        assert all(x.versus_vote.gain == 0 for x in rows) and rows[1].vote != rows[3].vote

    def test_it_leaves_out_the_examples_that_have_no_response(self):
        model = Scripted(lambda prompt: None if "row 3" in prompt[-20:] else "1")
        model.stream = lambda prompts, _: (
            (i, Reply(model.script(x[-1]["content"]), "stop", 1, 1)) for i, x in enumerate(prompts)
        )
        row = icl.compare(model, self.TASK, demos="retrieval", shots=4, seeds=0).record.rows[1]
        kept = ["row 3" not in x.text for x in self.TASK.test]
        assert row.missing == 10
        assert row.vote == pytest.approx(self.votes(shown_to(self.TASK, "retrieval", 4))[kept].mean())

    def test_the_retrieval_baseline_of_amplify_has_it(self, engine):
        run = icl.amplify(engine, self.TASK, method="random-fixed", shots=4, train=None, reading="free")
        assert run.record.row("retrieval").vote == pytest.approx(
            self.votes(shown_to(self.TASK, "retrieval", 4)).mean()
        )
        assert run.to_pandas().vote.notna().sum() == 1


def test_a_study_has_every_control(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("icl_engine.report.page.write_report", write_report)  # this test reads the pages
    write_task(tmp_path, test=4)
    tasks = [{"task": "films.yaml", "name": name} for name in "ab"]
    design = {"settings": ["random-labels"], "demos": ["retrieval"], "reading": ["contextual", "channel"]}
    design |= {"shots": [1, 2], "seeds": [0], "placement": "turns"}
    study = tmp_path / "study.yaml"
    study.write_text(json.dumps({"tasks": tasks, "models": [str(tiny)], "decompose": design}))
    assert main(["run", str(study), "--dry-run", "--json"]) == 0
    prompts = json.loads(capsys.readouterr().out)["counts"][0]["prompts"]
    assert 3 * (4 + 3 + 4 * 2) <= prompts <= 3 * 4 * (1 + 3 + 2)
    assert main(["run", str(study), "--out", str(tmp_path / "out")]) == 0
    record, name = icl.load_run(tmp_path / "out").record, "random-labels retrieval 2-shot, channel"
    (mean,) = (x for x in record.summary if x.name == name)
    assert mean.vote == pytest.approx(np.mean([x.vote for x in record.rows if x.name == name]))
    pages = [path.read_text() for path in (tmp_path / "out").rglob("report.html")]
    assert len(pages) == 3 and all(word in page for page in pages for word in (name, "Vote", "content-free"))
    assert "Vote" in capsys.readouterr().out
