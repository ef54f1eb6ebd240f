import argparse
import json
import os
import subprocess
import sys

import pytest

from icl_engine import Error, load_task
from icl_engine.cli import tasks

TABLE = "Subject;body;label\n" + "".join(
    f"[bold]caf\u00e9 {n};[/red] \x1b[2J {n};{label}\n" for n, label in enumerate(["007", "no", "null"] * 4)
)
COLUMNS = ["--input", "subject", "--input", "body", "--answer", "label"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        tasks.add_arguments(parser)
        tasks.run(parser.parse_args(list(map(str, arguments))))
        return capsys.readouterr().out

    return run


def test_the_built_in_tasks_are_listed_with_their_authors(command):
    listed = {entry["name"]: entry for entry in json.loads(command("--json"))["tasks"]}
    assert (listed["conll03"]["kind"], listed["sst2"]["kind"]) == ("spans", "labels")
    assert "Socher" in command()


def test_a_task_shows_its_counts_and_a_prompt(command, sample):
    shown = json.loads(command("sample", "--json"))
    assert (shown["train"], shown["test"], shown["labels"]["positive"]) == (
        100,
        100,
        {"train": 50, "test": 50},
    )
    assert shown["prompt"][-1] == {"role": "user", "content": sample.test[0].text}


def test_data_stays_text_in_the_terminal(command, write):
    shown = command(write("t.csv", TABLE), *COLUMNS)
    assert "[bold]" in shown and "[/red]" in shown and "\x1b[2J" not in shown


def test_the_written_task_file_loads_to_the_same_task(command, write, tmp_path):
    table, target = write("data/t.csv", TABLE.encode("cp1252")), tmp_path / "tasks/t.yaml"
    command(table, *COLUMNS, "--encoding", "cp1252", "--seed", 3, "--write", target)
    assert load_task(target) == load_task(
        table, None, ["subject", "body"], "label", encoding="cp1252", seed=3
    )


def test_writing_never_overwrites_and_needs_a_table(command, write):
    target = write("t.yaml", "mine")
    with pytest.raises(Error, match="exists already"):
        command(write("t.csv", TABLE), *COLUMNS, "--write", target)
    with pytest.raises(Error, match="needs a table"):
        command("sample", "--write", target)
    assert target.read_text() == "mine"


def test_checking_a_task_imports_no_torch():
    script = """
import argparse, sys
from icl_engine.cli import tasks
parser = argparse.ArgumentParser()
tasks.add_arguments(parser)
print("pydantic" in sys.modules, file=sys.stderr)
tasks.run(parser.parse_args(["sample"]))
print("torch" in sys.modules, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr.split() == ["False", "False"]


def test_a_terminal_that_lacks_a_character_shows_its_code(tmp_path):
    (tmp_path / "drinks.csv").write_text("text,label\n" + "a,café\nb,tea\nc,café\nd,tea\n", "utf-8")
    command = [
        sys.executable,
        "-m",
        "icl_engine",
        "tasks",
        "drinks.csv",
        "--input",
        "text",
        "--answer",
        "label",
    ]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    ended = subprocess.run(command, cwd=tmp_path, env=ascii_only, capture_output=True, check=True)
    assert rb"caf\xe9" in ended.stdout
