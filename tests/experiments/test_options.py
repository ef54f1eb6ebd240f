"""Each option is declared once, each method is one record, and a caller's own scores serve as a method."""

import inspect
import pydoc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mypy import api as mypy
from scripted import numbered_task
from speakers import chat

import icl_engine as icl
from icl_engine import choices
from icl_engine.cli.main import build_parser
from icl_engine.errors import ArgumentError, MaskError
from icl_engine.experiments.study.file import Amplify, Decompose
from icl_engine.methods.catalog import METHODS
from icl_engine.methods.options import AmplifyOptions, CompareOptions
from icl_engine.methods.search.searches import SEARCHES
from icl_engine.options import options_of

TASK = numbered_task(["yes", "no"], 12, 6)
GRID = {"shots": 2, "ps": [0.1, 0.4], "alphas": [1.2, 2.0]}
pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.mark.parametrize(
    ("call", "command", "declared", "section"),
    [
        (icl.amplify, "amplify", AmplifyOptions, Amplify),
        (icl.compare, "decompose", CompareOptions, Decompose),
    ],
)
def test_an_option_is_a_keyword_a_flag_and_a_study_key(call, command, declared, section):
    parameters, flags = inspect.signature(call).parameters, vars(build_parser().parse_args([command]))
    assert all(each.kind != each.VAR_KEYWORD for each in parameters.values())
    for name, option in options_of(declared).items():
        assert parameters[name].default == option.default and name in flags
        assert option.about in pydoc.render_doc(call)
        assert (option.swept_as or name) in section.model_fields or name == "seed"


@pytest.mark.parametrize("call", [icl.amplify, icl.compare])
def test_a_misspelt_keyword_is_named(call):
    with pytest.raises(icl.Error, match="no option 'shot'; did you mean 'shots'"):
        call("no model", shot=2)


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("shots", np.int64(3), (3,)),
        ("shots", np.array([4, 2, 4]), (4, 2)),
        ("seeds", range(2), (0, 1)),
        ("orders", np.uint8(2), 2),
        ("temperature", np.float32(0.5), 0.5),
        ("top_p", 1, 1.0),
        ("settings", "di", ("di",)),
        ("demos", [len, "bm25"], (len, "bm25")),
        ("test", None, None),
    ],
)
def test_an_option_becomes_plain_python(name, given, kept):
    assert repr(getattr(CompareOptions(**{name: given}), name)) == repr(kept)


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("orders", True, "must be a whole number, 1 or more, not True"),
        ("orders", 2.0, "must be a whole number, 1 or more, not 2.0"),
        ("orders", None, "must be a whole number, 1 or more, not None"),
        ("shots", [1, "2"], "must be a whole number, 0 or more, not '2'"),
        ("test", "auto", "must be a whole number, 1 or more, not 'auto'"),
        ("top_p", "0.5", "must be a number, not '0.5'"),
        ("reading", ["free", 1], "must be one of free, ranked, calibrated, contextual, channel, not 1"),
        ("shots", range(0), "is empty"),
    ],
)
def test_a_bad_option_is_named_with_its_cause(name, given, cause):
    with pytest.raises(ArgumentError, match=f"^{name} {cause}$"):
        CompareOptions(**{name: given})


def test_a_study_keeps_auto_apart_from_all():
    keys = [{}, {"unlabelled": "auto"}, {"unlabelled": "all"}]
    assert [Amplify(**each).options(0)[0].unlabelled for each in keys] == ["auto", "auto", None]


def test_help_imports_nothing_heavy():
    script = "import sys, icl_engine.cli.main as m; m.build_parser(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "pydantic"} & set(imported)


def test_the_engine_imports_without_pydantic():
    """A GPU runner need not have it."""
    script = "import sys; sys.modules['pydantic'] = None; from icl_engine import Engine, grid_search, neuron_scores"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_mypy_knows_the_keywords(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(icl.__file__).parents[1])
    lines = [
        "import icl_engine as icl",
        "found: icl.Results = icl.amplify('m', 'sample', shots=2, train=None, ps=[0.1], out='run')",
        "icl.amplify('m', shot=2)",
        "icl.compare('m', temperature='high')",
    ]
    (tmp_path / "program.py").write_text("\n".join(lines))
    errors = [line for line in mypy.run([str(tmp_path / "program.py")])[0].splitlines() if ": error:" in line]
    assert [line.split(":")[1] for line in errors] == ["3", "4"]


def test_every_record_and_choice_names_code():
    assert all(callable(method.load()) for method in METHODS.values())
    assert set(choices.SEARCHES) == set(SEARCHES)


def test_own_scores_and_an_own_function_find_what_the_built_in_method_does(engine, tmp_path):
    def mine(engine, chats, answers):
        assert all(each in [chat(row.text) for row in TASK.train] for each in chats)
        return icl.neuron_scores(engine, chats, "attribution", answers)

    built_in = icl.amplify(engine, TASK, method="attribution", **GRID)
    scores = mine(engine, [chat(row.text) for row in TASK.train], [row.answers for row in TASK.train])
    assert built_in.p
    for method, name in ((mine, "custom:mine"), (scores, "custom"), (scores.double().numpy(), "custom")):
        run = icl.amplify(engine, TASK, method=method, out=tmp_path, **GRID)
        assert run.mask.gains.equal(built_in.mask.gains) and run.results == built_in.results
        assert run.method == run.config["method"] == icl.load_run(tmp_path).mask.method == name


def test_other_scores_in_the_same_folder_get_their_own_mask(engine, tmp_path):
    scores = icl.neuron_scores(engine, [], "random")
    first, second = (
        icl.amplify(engine, TASK, method=lambda *_, x=x: x, out=tmp_path, **GRID) for x in (scores, -scores)
    )
    assert not ((first.mask.gains > 1) & (second.mask.gains > 1)).any() and first.p and second.p


def test_scores_of_one_layer(engine, monkeypatch):
    scores = icl.neuron_scores(engine, [], "random")
    scores[:-1] = 0
    options = {"method": scores, "shots": 2, "ps": 0.75, "alphas": 1.2}
    with pytest.warns(UserWarning, match="falls in a tie"):
        assert "falls in a tie" in icl.amplify(engine, TASK, **options).notes[0]
    used = []
    monkeypatch.setattr(
        engine, "gains_of", lambda mask, real=engine.gains_of: used.append(mask) or real(mask)
    )
    assert not icl.amplify(engine, TASK, layers=len(scores) - 1, **options).notes
    masks = [mask.gains for mask in used if mask]
    assert len(masks) >= 6 and all(
        (x[:-1] == 1).all() and (x[-1] > 1).sum() == round(0.75 * len(x[-1])) for x in masks
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": torch.ones(3)}, r"\[layers, neurons\]"),
        ({"method": np.ones((9, 9))}, r"\[9, 9\]"),
        ({"method": lambda *_: None}, "must be numbers"),
        ({"method": lambda *_: [[float("nan")]]}, "NaN"),
        ({"method": "random", "layers": [99]}, "layers must be"),
    ],
)
def test_bad_scores_are_named(engine, options, cause):
    with pytest.raises(MaskError, match=cause):
        icl.amplify(engine, TASK, **GRID, **options)
