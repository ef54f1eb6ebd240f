"""A command replaces only a file that is the same as its own. Any other is set aside, and the terminal says so."""

import shutil
from pathlib import Path

import pytest

import icl_engine as icl
from icl_engine.cli.main import main

RELEASE = Path(__file__).parents[1] / "release/0.8.0"


@pytest.fixture(autouse=True)
def two_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "two"):
        shutil.copytree(RELEASE / "runs/decompose-films-cbd6dec6", name)


@pytest.mark.parametrize(
    ("arguments", "mine"),
    [
        ("one --out index.html", "index.html"),
        ("one --out site", "site/report.html"),
        ("one", "one/report.html"),
        ("one two", "comparison.html"),
        ("one --svg charts", "charts/accuracy.svg"),
    ],
)
def test_report_keeps_a_users_file_and_repeats_itself_in_silence(capsys, arguments, mine):
    (path := Path(mine)).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert main(["report", *arguments.split()]) == 0
    aside = path.parent / "earlier/1"
    assert f"Moved the earlier {path.name} to {aside}" in capsys.readouterr().err
    assert (aside / path.name).read_text() == "mine" != path.read_text("utf-8")
    assert main(["report", *arguments.split()]) == 0
    assert "Moved" not in capsys.readouterr().err and list(aside.parent.iterdir()) == [aside]


def test_the_same_results_keep_a_file_that_was_edited_and_others_are_said_to_move():
    run = icl.load_run("one")
    Path("one/responses.jsonl").write_text("annotated")
    with pytest.warns(UserWarning, match=r"Moved the earlier responses.jsonl to one/earlier/1"):
        run.save("one")
    assert Path("one/earlier/1/responses.jsonl").read_text() == "annotated"
    with pytest.warns(UserWarning, match=r"results.json to one/earlier/2"):
        icl.load_run(RELEASE / "decompose").save("one")
    assert icl.load_run("one/earlier/2").responses == run.responses
