"""`icl-engine rerun` on local models. tests/execution, tests/release and test_revisions.py have its other cases."""

import json
import shutil
from dataclasses import field, fields, make_dataclass, replace
from pathlib import Path

import pandas
import pytest
import torch
from checkpoints import make_checkpoint
from safetensors.torch import load_file, save_file
from speakers import write_task

import icl_engine as icl
from icl_engine.cli.main import build_parser, main
from icl_engine.errors import ArgumentError, Notice
from icl_engine.execution.local.session import EngineSession
from icl_engine.experiments.compare.comparison import Comparison
from icl_engine.experiments.rerun.call import RerunCall
from icl_engine.methods.options import AmplifyOptions, CompareOptions
from icl_engine.options import Option, options_of
from icl_engine.tasks.table_task import TableOptions

pytestmark = [pytest.mark.usefixtures("no_charts", "hashed_embeddings"), pytest.mark.filterwarnings("ignore")]
LOCAL = "--model speaker --device cpu --shots 2 --max-new-tokens 4 --out run"
TABLE = "train.csv --test-file test.csv --input text --answer label"
DECOMPOSE = f"decompose {TABLE} {LOCAL} --seeds 0,1 --placement turns"
AMPLIFY = f"amplify films.yaml {LOCAL} --method attribution --ps 0.4 --alphas 2 --reading free"
QUICK = {"shots": 1, "seeds": 0, "placement": "turns", "max_new_tokens": 4}


@pytest.fixture(autouse=True)
def home(engine, tmp_path, monkeypatch):
    """The working directory of the original run, which has a task and a model."""
    (folder := tmp_path / "home").mkdir()
    monkeypatch.chdir(write_task(folder, train=8, test=4).parent)
    shutil.copytree(engine.name, "speaker")
    return folder


@pytest.fixture
def rerun(home, monkeypatch, capsys):
    """Repeat a run from another, empty working directory. Gives the status, the JSON or the text, and stderr."""

    def run(flags="--json", folder="run"):
        (elsewhere := home.parent / f"elsewhere-{len(list(home.parent.iterdir()))}").mkdir()
        monkeypatch.chdir(elsewhere)
        capsys.readouterr()
        before = contents(home)
        status = main(["rerun", str(home / folder), "--out", "again", *flags.split()])
        out, err = capsys.readouterr()
        assert contents(home) == before
        return status, json.loads(out) if "--json" in flags and out else out, err

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def original(line):
    assert main(line.split()) == 0


def read(folder, name="results.json"):
    return json.loads(Path(folder, name).read_text())


def assert_repeated(outcome, folder):
    status, found, _ = outcome
    assert (status, found["differences"], found["agreement"]["agrees"]) == (0, [], True)
    assert found == read("again", "rerun.json") and read("again")["results"] == read(folder)["results"]
    if read(folder)["kind"] != "study":
        assert Path("again/responses.jsonl").read_bytes() == (folder / "responses.jsonl").read_bytes()
        assert read("again")["inputs"] == read(folder)["inputs"]


def details(found):
    return [f"{each['input']}: {each['detail']}" for each in found["differences"]]


@pytest.mark.parametrize(
    "line",
    [
        f"decompose train.csv --input text --answer label --seed 3 --instruction Say {LOCAL} --seeds 1 --test 3",
        f"{DECOMPOSE} --demos retrieval --reading free,ranked --label-words flipped --label-words a,b --orders 2",
        f"{DECOMPOSE} --template original --template Q:{{input}}>{{answer}} --temperature 0.9 --dtype bfloat16",
        f"{AMPLIFY} --backend torch --seed 2 --test 3",
        f"amplify films.yaml {LOCAL} --method task-vector --train 6 --layers 1",
    ],
)
def test_a_run_is_repeated_from_its_record_alone(line, rerun, home):
    original(line)
    assert_repeated(rerun(), home / "run")
    before, after = read(home / "run"), read("again")
    assert after["config"] == before["config"] | {"model": str(home / "speaker")}
    assert [after.get(x) for x in ("placement_trial", "train_is_auto")] == [
        before.get(x) for x in ("placement_trial", "train_is_auto")
    ]


def test_a_repeat_computes_again_and_says_how_the_results_differ(rerun, home, monkeypatch):
    original(DECOMPOSE)
    rows, answer = read("run"), EngineSession.answer
    before = [json.loads(line) for line in Path("run/responses.jsonl").read_text().splitlines()]
    computed, complete = [], EngineSession._complete
    monkeypatch.setattr(EngineSession, "_complete", lambda *x: (computed.append(len(x[1])), complete(*x)))
    assert "all 12 responses are identical" in rerun("")[1] and sum(computed) == len(before) == 12

    monkeypatch.setattr(EngineSession, "answer", lambda *x: [replace(y, text="yes") for y in answer(*x)])
    status, found, _ = rerun()
    differing, largest = sum(x["response"] != "yes" for x in before), found["agreement"]["score_changes"][0]
    worst = max([rows["baseline"], *rows["results"]], key=lambda row: abs(row["accuracy"] - 0.75))
    assert (status, found["differences"], found["agreement"]["differing"]) == (1, [], differing)
    assert largest == {"run": None, "row": worst["condition"], "after": 0.75} | {
        "before": worst["accuracy"],
        "interval": worst["interval"],
    }
    said = rerun("")[1]
    assert f"{differing} of 12 responses have changed" in said
    assert (
        f"{100 * (0.75 - worst['accuracy']):+.1f} points" in said
        and f"[{100 * worst['interval'][0]:.1f}, " in said
    )


def test_each_difference_is_named_before_computing(rerun, home, monkeypatch):
    original(DECOMPOSE)
    data = read("run")
    data["versions"]["numpy"], data["config"]["colour"] = "1.0", "red"
    data["inputs"] |= {"device": "cuda", "processor": "A card", "code": "0"}
    data["backend"] = data["config"]["model_identity"]["backend"] = "cuda"
    data["config"]["model_identity"]["dtype"] = "float16"
    Path("run/results.json").write_text(json.dumps(data))
    Path("test.csv").write_text(Path("test.csv").read_text().replace("yes", "no", 1))
    Path("train.csv").write_text(Path("train.csv").read_text() + "one more,yes\n")
    make_checkpoint("speaker", seed=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(EngineSession, "answer", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))

    status, found, _ = rerun("--json --dry-run --instruction Say")
    assert (status, found["agreement"], Path("again").exists()) == (1, None, False)
    expected = [
        "data: The training rows of train differ: there were 8, and there are 9",
        "data: The test rows",
    ]
    expected += [
        "data: The instruction",
        "device: The device was cuda, and is cpu",
        "device: The processor was A card",
    ]
    expected += ["versions: The digest", "model: The model speaker differs in its weights"]
    expected += [
        "backend: The backend of speaker was cuda, and is cpu-native",
        "dtype: The dtype of speaker was float16",
    ]
    expected += ["versions: numpy was 1.0", "options: This release has no option 'colour'"]
    assert all(x.startswith(y) for x, y in zip(details(found), expected, strict=True))
    status, _, err = rerun("--instruction Say")
    assert status == 130 and all(f"warning: {x['detail']}" in err for x in found["differences"])


def test_a_cpu_that_rounds_otherwise_is_named(rerun):
    original(f"{DECOMPOSE} --dtype bfloat16")
    data = read("run")
    data["config"]["model_identity"]["rounds_inputs"] ^= True
    Path("run/results.json").write_text(json.dumps(data))
    assert [x["input"] for x in rerun("--json --dry-run")[1]["differences"]] == ["device"]
    assert [x["input"] for x in rerun("--json --dry-run --dtype float32")[1]["differences"]] == ["dtype"]


def test_weights_that_were_only_rounded_are_named(rerun):
    original(DECOMPOSE)
    weights = {name: x.bfloat16() for name, x in load_file("speaker/model.safetensors").items()}
    save_file(weights, "speaker/model.safetensors", {"format": "pt"})
    status, found, _ = rerun("--json --dry-run")
    assert status == 1 and details(found)[0].startswith("model: The files of speaker differ")


def test_a_vote_and_a_category_are_compared(rerun):
    original(f"{DECOMPOSE} --demos retrieval")
    data, lines = read("run"), Path("run/responses.jsonl").read_text().splitlines()
    data["results"][-1]["vote"] = 0.123
    Path("run/results.json").write_text(json.dumps(data))
    first = json.loads(lines[0])
    first["category"] = "oos" if first["category"] != "oos" else "isoof"
    Path("run/responses.jsonl").write_text("\n".join([json.dumps(first), *lines[1:]]) + "\n")
    found = rerun()[1]["agreement"]
    assert found["differing"] == 1
    assert [x["row"] for x in found["score_changes"]] == ["the vote of icl retrieval 2-shot"]


def test_other_test_rows_are_not_paired_with_the_originals(rerun):
    original(DECOMPOSE)
    heading, _, *rows = Path("test.csv").read_text().splitlines()
    Path("test.csv").write_text("\n".join([heading, *rows, "a new film,yes"]))
    status, found, _ = rerun()
    assert [status, *(found["agreement"][x] for x in ("differing", "missing", "added"))] == [1, 0, 3, 3]


def test_what_has_moved_is_supplied_by_the_flags_that_the_error_names(rerun, home):
    original(DECOMPOSE)
    (moved := home / "moved").mkdir()
    for name in ("train.csv", "test.csv", "speaker"):
        Path(name).rename(moved / name)
    status, _, err = rerun()
    assert status == 2 and all(flag in err for flag in ("--task", "--test-file", "--model"))
    assert not Path("again").exists()
    for flags in (f"--task {moved}/train.csv", f"--data-dir {moved}"):
        status, found, _ = rerun(f"{flags} --model {moved}/speaker --json")
        assert (status, found["differences"]) == (0, [])


def test_the_original_folder_and_any_other_stored_work_are_refused(capsys, monkeypatch):
    original(DECOMPOSE)
    shutil.copytree("run", "copy")
    Path("link").symlink_to("run")
    before = contents(Path())
    for out, cause in [
        *((x, "never changes") for x in ("run", "run/in", "link/in", ".")),
        ("copy", "not empty"),
    ]:
        assert main(["rerun", "run", "--out", out]) == 2 and cause in capsys.readouterr().err
    assert main(["rerun", "run"]) == 2 and "--out" in capsys.readouterr().err
    assert contents(Path()) == before

    with monkeypatch.context() as stopped:
        stopped.setattr(icl.Results, "save", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert main(["rerun", "run", "--out", "again"]) == 130
    assert [main(["rerun", "run", "--out", "again"]) for _ in range(2)] == [0, 2]
    assert main(["rerun", "again", "--out", "third"]) == 0


def test_a_given_mask_comes_from_the_runs_own_folder(engine, rerun, home):
    gains = torch.full((engine.config.layers, engine.config.neurons), 1.5)
    icl.compare("speaker", "films.yaml", masks={"My mask": icl.Mask(gains)}, out="run", **QUICK)
    assert_repeated(rerun(), home / "run")
    icl.Mask(gains * 2).save(next((home / "run").glob("mask-*")))
    assert details(rerun("--json --dry-run")[1]) == [
        "options: The file of the mask My mask has changed since the run."
    ]


def test_the_rewrites_are_those_that_the_run_showed(tiny, rerun, home):
    options = f"decompose {TABLE} --kind generation {LOCAL} --seeds 0 --placement turns --styles formal"
    original(f"{options} --rewriter {tiny} --rewrites own.yaml")
    entries = [{"style": "formal", "original": x, "rewrite": f"{x}, sir"} for x in ("yes", "no")]
    Path("own.yaml").write_text(json.dumps({"rewrites": entries}))
    original(f"{options} --rewriter {tiny} --rewrites own.yaml")
    Path("own.yaml").unlink()
    assert read("run")["inputs"]["rewriter"]["model"] == str(tiny)
    assert_repeated(rerun(), home / "run")
    shown = read("again", "recipe.json")["rewrites"]
    assert shown and all(each in entries for each in shown)


def test_a_run_that_was_trained_from_another(rerun, home):
    original(AMPLIFY.replace("--out run", "--out first"))
    Path("corrected.csv").write_text("text,fixed\nit is a film,no\nthe film,yes\n")
    original("amplify corrected.csv --from first --answer fixed --device cpu --out run")
    assert_repeated(rerun(), home / "run")
    assert read("again")["versus_earlier"] == read(home / "run")["versus_earlier"]
    (home / "first").rename(home / "moved")
    (home / "corrected.csv").rename(home / "fixed.csv")
    status, _, err = rerun()
    assert status == 2 and "--from" in err and "--task" in err
    assert rerun(f"--from {home}/moved --task {home}/fixed.csv --dry-run")[0] == 0


def test_a_study_and_a_run_inside_it(rerun, home):
    tasks = ["films.yaml", {"task": "train.csv", "input": "text", "answer": "label"}, "sample"]
    amplify = {"methods": "lape", "seeds": 1, "shots": 1, "test": 2, "train": 4, "ps": 0.4, "alphas": 2}
    amplify |= {"reading": "free", "max_new_tokens": 3}
    study = {"seed": 5, "tasks": tasks, "models": "./speaker", "amplify": amplify, "decompose": QUICK}
    Path("study.yaml").write_text(json.dumps(study))
    original("run study.yaml --tasks films,train --device cpu --out run")
    Path("study.yaml").unlink()
    before = read("run")
    assert_repeated(rerun(), home / "run")
    assert [read("again")[x] for x in ("summary", "runs")] == [before["summary"], before["runs"]]

    inside = f"run/{before['runs'][0]['folder']}"
    assert main(["rerun", str(home / inside), "--out", str(home / "run/again")]) == 2
    shutil.copytree(home / inside, home / "alone")
    assert_repeated(rerun(folder="alone"), home / "alone")
    assert Path("again/mask.safetensors").exists() and read("again")["config"]["others"] == ["train"]

    (home / "films.yaml").rename(home / "movies.yaml")
    assert "--task films=FILE" in rerun()[2] and "NAME=VALUE" in rerun(f"--task {home}/movies.yaml")[2]
    assert rerun(f"--task films={home}/movies.yaml --dry-run")[0] == 0


def test_what_python_gave_in_memory_is_asked_for(engine):
    def first(query, pool, shots):
        return pool[:shots]

    frames = {name: pandas.read_csv(f"{name}.csv") for name in ("train", "test")}
    task = icl.load_task(frames["train"], input="text", answer="label", test_file=frames["test"])
    icl.compare(engine, task, demos=["random", first], out="run", **QUICK)
    with pytest.raises(ArgumentError, match=r"(?s)in memory.*--task.*--test-file.*'first'.*demos=\.\.\."):
        icl.rerun("run", "again")
    found = icl.rerun("run", "again", task="train.csv", test_file=frames["test"], demos=first)
    assert found.agreement.agrees and not found.differences and "first" in found.unchecked[0]

    loaded = icl.load_task("films.yaml")
    changed, scores = (
        replace(loaded, test=loaded.test[:2]),
        torch.rand(engine.config.layers, engine.config.neurons),
    )
    icl.amplify(engine, changed, method=scores, ps=0.4, alphas=2, shots=1, reading="free", out="own")
    with pytest.raises(ArgumentError, match=r"(?s)changed in Python.*--task.*method=\.\.\."):
        icl.rerun("own", "own-again")
    assert icl.rerun("own", "own-again", task=changed, method=scores).agreement.agrees
    with pytest.warns(Notice, match="test rows of films differ: there were 2, and there are 4"):
        assert not icl.rerun("own", "whole", task="films.yaml", method=scores).agreement.agrees


def test_a_new_option_is_recorded_and_repeated_with_no_other_change(engine, monkeypatch):
    """Declaring the option is all that this test does for it."""
    declared = ("stop_after", int, field(default=1, metadata={"option": Option(1, "a new option", int)}))
    wider = make_dataclass("Wider", [declared], bases=(CompareOptions,), frozen=True, kw_only=True)
    seen, run = [], Comparison.run
    monkeypatch.setattr(Comparison, "run", lambda self, *x: (seen.append(self.options), run(self, *x))[1])
    for module in ("original", "repeat"):
        monkeypatch.setattr(f"icl_engine.experiments.rerun.{module}.CompareOptions", wider)
    monkeypatch.setattr(
        "icl_engine.experiments.compare.comparison.Comparison",
        lambda task, _, retriever: Comparison(task, wider(stop_after=7, **QUICK), retriever),
    )
    icl.compare(engine, "films.yaml", out="run")
    assert not icl.rerun("run", "again").differences
    assert seen[0] == seen[1] and seen[1].stop_after == read("run")["config"]["stop_after"] == 7


@pytest.mark.parametrize(
    ("command", "declared"), [("amplify", AmplifyOptions), ("decompose", CompareOptions)]
)
def test_no_flag_of_an_experiment_escapes_the_record(command, declared):
    """A flag is a declared option or says how a table is read, which are both recorded whole, or it is listed here."""
    recorded = {
        "task",
        "data_dir",
        "instruction",
        "earlier",
        "rewriter",
        "rewriter_api_base",
        "api",
        "api_base",
    }
    recorded |= {"model", "revision", "device", "dtype", "backend", "template_options", "extra_body"}
    of_no_effect = {"command", "handler", "json", "out", "ray", "concurrency", "api_key_env"}
    flags = set(vars(build_parser().parse_args([command])))
    assert flags <= {*options_of(declared), *TableOptions._fields, *recorded, *of_no_effect}
    assert set(TableOptions._fields) <= {each.name for each in fields(RerunCall)}
