"""Run folders from scripted responses, measured and stored by the product's own code, and a browser."""

import json

import pytest
from browsing import program
from judging import summarise
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import judge
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.execution.session import Answer
from icl_engine.experiments.compare.design import Framing, Treatment
from icl_engine.experiments.study.averages import decompose_rows
from icl_engine.report.page import write_report
from icl_engine.results.folder import read_results
from icl_engine.results.means import means_over_tasks
from icl_engine.results.run import stamp
from icl_engine.results.study import StudyResults
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.task import Example, Task
from icl_engine.tasks.wording import Wording

FRAMING = Framing(None, "original", "original", None, "")
ZERO_SHOT = Treatment(FRAMING, "zero-shot")
CUT = "Well, on the one"
USAGE = {"prompt_tokens": 1234567, "completion_tokens": 890}


class Script:
    """Responses are spelt as letters: right, wrong, out of space, out of format, cut, and `-` for none."""

    def __init__(self, root):
        self.root = root

    def task(self, size, name="reviews", kind="labels", text="review {}", groups=("",)):
        test = tuple(
            Example(text.format(i), (("good", "bad")[i % 2],), groups[i % len(groups)]) for i in range(size)
        )
        forms = {
            "formats": {"good": ("good",), "bad": ("bad",)},
            "synonyms": {"good": ("fine",), "bad": ("poor",)},
        }
        return Task(name, kind, ("good", "bad") * (kind == "labels"), (), test, "Judge it.", **forms)

    def spell(self, task, letters):
        if not isinstance(letters, str):
            return letters
        words = {
            "good": {"r": "good", "w": "bad", "o": "Hard to say.", "f": "It is fine", "c": CUT, "-": None},
            "bad": {"r": "bad", "w": "good", "o": "Hard to say.", "f": "It is poor", "c": CUT, "-": None},
        }
        return [words[example.answers[0]][letter] for example, letter in zip(task.test, letters, strict=True)]

    def amplify(self, zero, few, amplified, random, task=None, name="amplify", shots=5, **changes):
        task = task or self.task(len(zero))
        said = {"zero-shot": zero, "few-shot": few, "amplified": amplified, "random": random}
        said = {row: [self.spell(task, letters)] for row, letters in said.items()}
        labels = {"few-shot": shots, "amplified": 48}
        rows = [
            {"condition": row, "labels_used": labels.get(row, 0), "draws": int(row != "zero-shot")}
            | USAGE
            | summarise(task, task.test, runs, said["zero-shot"], True).as_json()
            for row, runs in said.items()
        ]
        cells = [
            {"p": p, "alpha": alpha, "accuracy": accuracy}
            for p, alpha, accuracy in [(0.1, 1.1, 0.13), (0.1, 1.5, None), (0.2, 1.1, 0.87), (0.2, 1.5, 0.0)]
        ]
        mask = {"category": "", "p": 0.2, "alpha": 1.1, "train_rows": 48, "neurons": 10, "tuning": None}
        mask |= {
            "amplified_by_layer": [1, 0, 5],
            "change_by_layer": [0.01, 0, 0.05],
            "file": "mask.safetensors",
        }
        mask |= {"grid": {"search": "race", "loss_bound": 0.042, "trials": 99, "cells": cells}}
        data = {
            "method": "attribution",
            "config": {"shots": shots},
            "majority": 0.5,
            "p": 0.2,
            "alpha": 1.1,
            "accuracy": {row["condition"]: row["accuracy"] for row in rows},
            "gap_closed": rows[2]["gain"] / rows[1]["gain"] if rows[1]["gain_interval"][0] > 0 else None,
            "versus_random": summarise(task, task.test, said["amplified"], said["random"], True)
            .as_gain()
            .as_json(),
            "prompt_tokens_saved": 0.625,
            "results": rows,
            "masks": [mask],
        }
        return self._store("amplify", name, task, said, data | changes)

    def decompose(self, zero, conditions, task=None, name="decompose", **changes):
        """`conditions` maps the fields of a `Treatment` to each seed's responses."""
        task = task or self.task(len(zero))
        said = {ZERO_SHOT: [zero]} | {
            Treatment(FRAMING, *fields): runs for fields, runs in conditions.items()
        }
        said = {
            condition: [self.spell(task, letters) for letters in runs] for condition, runs in said.items()
        }
        rows = [
            {"condition": each.name, "seeds": list(range(len(runs))), "uses_gold_label": each.uses_gold_label}
            | {"draws": len(runs) * each.is_random}
            | {key: getattr(each, key) for key in ("setting", "demos", "shots", "style")}
            | summarise(task, task.test, runs, said[ZERO_SHOT]).as_json()
            | USAGE
            for each, runs in said.items()
        ]
        data = {
            "config": {},
            "baseline": rows[0],
            "results": rows[1:] or rows,
            "usage": USAGE,
            "majority": None,
        }
        return self._store(
            "decompose", name, task, {each.name: runs for each, runs in said.items()}, data | changes
        )

    def _store(self, kind, name, task, said, data):
        about = {key: getattr(task, key) for key in ("name", "kind", "metric", "labels", "instruction")}
        data = (
            stamp()
            | {"kind": kind, "model": "a/model", "backend": "cpu-native", "task": about, "notes": []}
            | data
        )
        records = [
            json.dumps(record.as_json()) + "\n"
            for condition, runs in said.items()
            for seed, texts in enumerate(runs)
            for record in judge(
                Condition(
                    condition,
                    PromptFormat(Wording(task), "turns"),
                    Selector(task),
                    strict=kind == "amplify",
                    seed=seed,
                ),
                task.test,
                [Answer(text, "length" if text == CUT else "stop", 1, 1) for text in texts],
            ).responses
        ]
        folder = self.root / name
        folder.mkdir(parents=True)
        (folder / "results.json").write_text(json.dumps(data))
        (folder / "responses.jsonl").write_text("".join(records))
        return folder


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
def clear_win(script):
    """From 20% to 80%: +50 points of label space, +20 of format and -10 of discrimination."""
    return script.amplify("oooooffrrw" * 10, "rrrrrrwwww" * 10, "rrrrrrrrww" * 10, "oooooffrrw" * 10)


@pytest.fixture
def long_texts(script):
    """Each input has 120 words, and one response has 121. They end in `input0`, `input1` and `response`."""
    task = script.task(2, text="a long text " * 40 + "input{}")
    return script.decompose(["so very wordy " * 40 + "response", "bad"], {("di",): ["rw"]}, task)


@pytest.fixture
def study(script):
    """The folder of a study, from zero-shot's letters and the conditions' for each model and task."""

    def study(models, measures=(), majority=None):
        rows, runs = [], []
        for model, tasks in models.items():
            for task, (zero, said) in tasks.items():
                folder = f"study/runs/{len(runs)}"
                data = read_results(
                    script.decompose(zero, said, script.task(len(zero), task), folder, majority=majority)
                )
                rows += decompose_rows(model, data)
                runs.append(
                    {"model": model, "task": task, "about": "decompose", "folder": folder[6:], "notes": []}
                )
        printed = {"source": "Table 7", "model": "Big", "condition": "icl random 5-shot", "value": 0.1}
        figures = [printed | {"measure": x, "column": column} for x in measures for column in ("mean", task)]
        config = {"tasks": [{"task": name, "input": []} for name in tasks], "decompose": {"test": 200}}
        data = StudyResults(
            **stamp(),
            **{"kind": "study", "name": "trial", "about": "", "config": config, "notes": [], "skipped": []},
            runs=runs,
            rows=rows,
            summary=means_over_tasks(rows),
            paper={"title": "A paper", "note": "", "figures": figures},
        )
        (script.root / "study/results.json").write_text(json.dumps(data.as_json()))
        return script.root / "study"

    return study


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each chart made, with no time spent on SVG. All are small enough to need no narrow drawing."""
    axes = []

    def keep(figure, output, **_):
        axes.append(figure.axes[0])
        output.write('<svg viewBox="0 0 200 100"></svg>')

    monkeypatch.setattr(Figure, "savefig", keep)
    return axes


@pytest.fixture(scope="module")
def browser():
    found = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def tab(browser):
    """It must load nothing but pages, and raise no error."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    yield page
    page.close()
    assert events == []


@pytest.fixture
def visit(tab, tmp_path):
    """Opens the page of some folders."""

    def visit(*folders):
        write_report(folders, tmp_path / "page.html")
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    return visit
