"""`amplify` and `decompose` as a user runs them."""

import errno
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from checkpoints import make_checkpoint
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from oracle import edit_json
from safetensors.torch import save_file
from speakers import make_speaker, skip_charts, write_task

import icl_engine as icl
from icl_engine.cli.main import COMMANDS, main

QUICK = {
    "amplify": ["--method", "attribution", "--ps", "0.1,0.4", "--alphas", "1.2,2", "--shots", "2"],
    "decompose": ["--shots", "2", "--seeds", "0"],
}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return make_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture
def command(speaker, tmp_path, monkeypatch, capsys):
    """Run in a folder that holds a task. Gives the status, stdout and stderr."""
    monkeypatch.chdir(write_task(tmp_path, test=6).parent)

    def run(name, *flags, task="films.yaml", charts=False):
        capsys.readouterr()
        given = [task, "--model", speaker, "--device", "cpu", *QUICK[name]] if name in QUICK else []
        with monkeypatch.context() as patch:
            if not charts:
                skip_charts(patch)
            return main([name, *map(str, [*given, *flags])]), *capsys.readouterr()

    return run


def assert_refused(outcome, *named):
    status, out, err = outcome
    assert (status, out) == (2, "") and "Traceback" not in err
    message = err[err.index("icl-engine: ") :]
    assert all(word in message for word in named), message
    assert not list(Path().rglob("*partial*"))


def test_amplify_prints_one_object(command, speaker):
    status, out, err = command(
        "amplify", "--json", "--out", "run", "--train", "all", "--test", "5", charts=True
    )
    data = json.loads(out)
    assert status == 0 and data == json.loads(Path("run/results.json").read_text())
    assert data["backend"] == "cpu-native" and data["p"] in (0.1, 0.4) and data["alpha"] in (1.2, 2)
    assert list(data["accuracy"]) == ["zero-shot", "few-shot", "amplified", "random", "retrieval", "combined"]
    assert list(data["ranked"]) == list(data["calibrated"]) == list(data["accuracy"])
    assert set(data["baselines"]) == {"embeddings", "majority"}
    assert {"mask.safetensors", "report.html", "responses.jsonl"} <= set(os.listdir("run"))
    assert "Searching the grid" in err and " left" in err and "report.html" in err
    options = {"ps": [0.1, 0.4], "alphas": [1.2, 2.0], "shots": 2, "train": None, "test": 5}
    assert (
        data
        == icl.amplify(icl.Engine.load(speaker, "cpu"), "films.yaml", method="attribution", **options).data
    )


def test_decompose_prints_one_object(command):
    status, out, _ = command(
        "decompose", "--json", "--out", "run", "--settings", "di, icl", "--shots", "1,3", charts=True
    )
    data = json.loads(out)
    assert status == 0 and data == json.loads(Path("run/results.json").read_text())
    rows = [(row["setting"], row["demos"], row["shots"]) for row in data["results"]]
    assert rows == [("di", None, 0), ("icl", "random", 1), ("icl", "random", 3)]
    for row in data["results"]:
        gain = row["label_space"] + row["format"] + row["discrimination"]
        assert gain == pytest.approx(row["accuracy"] - data["baseline"]["accuracy"])
    assert len(Path("run/responses.jsonl").read_text().splitlines()) == 4 * 6
    assert Path("run/report.html").is_file() and not Path("run/mask.safetensors").exists()


def test_the_default_task_and_a_search_that_is_ignored(speaker, tmp_path, capsys, monkeypatch):
    skip_charts(monkeypatch)
    flags = ["--model", str(speaker), "--search", "race", "--train", "4", "--test", "2", "--shots", "1"]
    assert main(["amplify", *flags, "--device", "cpu", "--out", str(tmp_path), "--json"]) == 0
    out, err = capsys.readouterr()
    data = json.loads(out)
    assert (data["task"]["name"], data["p"], data["alpha"]) == ("sample", None, None)
    assert f"warning: {data['method']} has no grid" in err


def test_a_table_with_its_columns_and_a_folder_for_each_command(command):
    flags = ["--input", "text", "--answer", "label", "--instruction", "Say {yes}"]
    outcomes = [command("decompose", *flags, "--seed", seed, task="train.csv") for seed in (0, 0, 1)]
    assert [status for status, *_ in outcomes] == [0] * 3 and "zero-shot" in outcomes[0][1]
    assert outcomes[0][1] == outcomes[1][1] and len(folders := list(Path("runs").iterdir())) == 2
    assert json.loads((folders[0] / "results.json").read_text())["task"]["instruction"] == "Say {yes}"


@pytest.mark.parametrize("name", QUICK)
class TestBadInput:
    def test_an_empty_task(self, command, name):
        Path("empty.json").write_text('{"Definition": ["Say yes."], "Instances": []}')
        assert_refused(command(name, task="empty.json"), "empty.json")
        Path("train.csv").write_text("text,label\n")
        assert_refused(command(name), "train.csv")
        assert not Path("runs").exists()

    def test_more_shots_than_examples(self, command, name):
        assert_refused(command(name, "--shots", 15), "15 shots", "has 14")
        assert not Path("runs").exists()

    def test_a_prompt_beyond_the_context(self, command, name):
        with Path("test.csv").open("a") as file:
            file.write("#" * 3000 + ",yes\n")
        assert_refused(command(name), "test example 6", "it has 30", "2048")
        assert not list(Path().rglob("results.json"))

    @pytest.mark.parametrize(
        ("error", "named"), [(GatedRepoError, "is gated"), (RepositoryNotFoundError, "neither a folder nor")]
    )
    def test_a_gated_or_missing_model(self, no_hub, command, name, monkeypatch, error, named):
        refusal = error("refused", response=MagicMock())
        monkeypatch.setattr("huggingface_hub.snapshot_download", MagicMock(side_effect=refusal))
        assert_refused(command(name, "--model", "some/model"), "some/model", named)
        assert_refused(command(name, "--model", "./absent"), "absent", "not a folder")
        assert not Path("runs").exists()

    def test_another_architecture(self, command, name, speaker):
        Path("qwen").mkdir()
        Path("qwen/config.json").write_text((speaker / "config.json").read_text())
        edit_json(Path("qwen/config.json"), model_type="qwen2")
        assert_refused(command(name, "--model", "qwen"), "qwen2")

    def test_a_file_as_the_run_folder(self, command, name):
        assert_refused(command(name, "--out", "train.csv"), "train.csv")

    @pytest.mark.parametrize("room", [0, 13_000])
    def test_no_room_for_the_store(self, command, name, room):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        flags = (
            ("--json", "--seeds", "0,1,2,3,4,5,6,7") if name == "decompose" else ("--json",)
        )  # to outgrow a page
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            outcome = command(name, "--out", "run", *flags)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_refused(outcome, "run")
        assert command(name, "--out", "run", *flags)[:2] == command(name, "--out", "anew", *flags)[:2]

    def test_a_disk_that_fills_at_each_file(self, command, name, monkeypatch):
        assert command(name, "--out", "whole")[0] == 0
        whole = {p.name: p.stat().st_size for p in Path("whole").glob("[mr]*.*")}
        for count in range(len(whole)):
            full = OSError(errno.ENOSPC, "No space left on device")
            monkeypatch.setattr(os, "fsync", MagicMock(side_effect=[None] * count + [full]))
            assert_refused(command(name, "--out", f"run{count}"), "No space left", f"run{count}")
            written = {p.name: p.stat().st_size for p in Path(f"run{count}").glob("[mr]*.*")}
            assert len(written) == count and written.items() <= whole.items()


def test_a_mask_of_another_model_or_with_a_nan(command, speaker):
    assert command("amplify", "--out", "run")[0] == 0
    flags = ["--format", "ia3", "--out", "exported", "--model"]
    assert_refused(
        command("export", "run/mask.safetensors", *flags, make_checkpoint("other", seed=1)), "another model"
    )
    gains = icl.Mask.load("run/mask.safetensors").gains
    gains[1, 2] = float("nan")
    save_file({"gains": gains}, "nan.safetensors", {"format": "icl-engine-mask", "format_version": "1"})
    assert_refused(command("export", "nan.safetensors", *flags, speaker), "NaN")
    assert not Path("exported").exists()


@pytest.mark.parametrize("flags", [["--shots", "few"], ["--ps", "0.1,"], ["--colour"]], ids=str)
def test_a_malformed_flag(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["amplify", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


HELP = """
import contextlib, sys
from icl_engine.cli.main import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print({"torch", "transformers", "numpy", "pandas", "openai", "ray"} & set(sys.modules))
"""


def test_help_imports_nothing_heavy():
    out = subprocess.check_output([sys.executable, "-c", HELP], text=True)
    assert out.count("usage: icl-engine") == 1 + len(COMMANDS) and out.endswith("set()\n")
