"""What a release stored still opens, and what was written against it still runs. `record.py` made the folders."""

import csv
import json
import re
import shutil
from html import unescape
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from release.record import PREDICTIONS, SERVER, interface, predict_command, reply
from safetensors import safe_open
from speakers import skip_charts

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.execution.remote import WITNESSES

HERE = Path(__file__).parent
RELEASES = ("0.1.0", "0.8.0")  # commits 15d8359 and 5aabcf0
RELEASED = {name: json.loads((HERE / name / "interface.json").read_text()) for name in RELEASES}
SPEAKER = HERE / "0.8.0/speaker"  # the model of every release's runs


def in_each_release(pattern):
    return [
        (name, str(x.relative_to(HERE / name)))
        for name in RELEASES
        for x in sorted((HERE / name).rglob(pattern))
    ]


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / "copy"))
    shutil.copytree(SPEAKER, "speaker", dirs_exist_ok=True)


@pytest.fixture
def command(release, monkeypatch, capsys):
    def run(name):
        skip_charts(monkeypatch)
        assert main([*RELEASED[release]["commands"][name].split(), "--json"]) == 0
        out, err = capsys.readouterr()
        return json.loads(out), Path(re.search("Report: (.*)", err)[1]).parent

    return run


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def responses_in(folder):
    return [json.loads(line) for line in Path(folder, "responses.jsonl").read_text().splitlines()]


def keys_of(value, within=""):
    if isinstance(value, dict):
        return {
            found for key in value for found in (f"{within}.{key}", *keys_of(value[key], f"{within}.{key}"))
        }
    return {found for each in value for found in keys_of(each, within)} if isinstance(value, list) else set()


def test_calls_and_flags_are_still_there(release):
    now = interface()
    for name, parameters in RELEASED[release]["calls"].items():
        positional = [each for each in parameters if each[1] != "KEYWORD_ONLY"]
        assert now["calls"][name][: len(positional)] == positional
        assert all(each in now["calls"][name] for each in parameters)
        assert not [
            each for each in now["calls"][name] if each[2] and each not in parameters
        ]  # newly required
    for name, flags in RELEASED[release]["flags"].items():
        assert set(flags) <= set(now["flags"][name])


def test_the_task_file():
    task = icl.load_task("films.yaml")
    assert (task.name, task.kind, task.labels, task.max_new_tokens) == ("films", "labels", ("yes", "no"), 20)
    asked = [icl.Example(each["text"], tuple(each["answers"])) for each in responses_in("amplify")[:4]]
    assert list(task.test) == asked and len(task.train) == 8
    assert task.read("é") == icl.Reading("isoof", "no")


@pytest.mark.parametrize(("release", "path"), in_each_release("mask.safetensors"))
def test_a_mask_opens_whole_and_fits_its_model(path):
    mask = icl.Mask.load(path)
    with safe_open(path, "pt") as file:
        assert mask.gains.equal(file.get_tensor("gains"))
        stored = {key: value for key, value in file.metadata().items() if not key.startswith("format")}
    assert {key: str(getattr(mask, key)) for key in stored} == stored
    run = [each for each in responses_in(Path(path).parent) if each["condition"] == "amplified"]
    system = {"role": "system", "content": "it is a film"}
    chats = [[system, {"role": "user", "content": each["text"]}] for each in run]
    made = icl.Engine.load("speaker", "cpu").generate(chats, mask=mask)
    assert [each.text for each in made] == [each["response"] for each in run]
    assert main(["export", path, "--model", "speaker", "--format", "ia3", "--out", "adapter"]) == 0


@pytest.mark.parametrize(("release", "path"), in_each_release("results.json"))
def test_a_folder_opens_whole(path, capsys):
    folder = str(Path(path).parent)
    stored = results_in(folder)
    run = icl.load_run(folder)
    assert run.data == stored and (run.kind == "study" or run.responses == responses_in(folder))
    assert main(["report", folder, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"] == [stored] == [results_in(folder)]
    assert main(["report", folder]) == 0
    for shown in (capsys.readouterr().out, unescape(Path(folder, "report.html").read_text("utf-8"))):
        assert all(f"{100 * row['accuracy']:.1f}" in shown for row in stored["results"])


@pytest.mark.parametrize("is_reachable", [True, False])
@pytest.mark.parametrize(
    ("release", "name"),
    [(x, name) for x in RELEASES for name, line in RELEASED[x]["commands"].items() if "--api-base" in line],
)
def test_paid_responses_are_not_asked_for_again(release, command, monkeypatch, name, is_reachable):
    """But for a few, which show that the server has the same weights."""

    def as_recorded(extra_body, **request):  # the stand-in's text depends on how its arguments are laid out
        return (
            reply(**request, **extra_body) if release == "0.1.0" else reply(**request, extra_body=extra_body)
        )

    opened, create = MagicMock(), MagicMock(side_effect=as_recorded if is_reachable else ConnectionError)
    client = opened.return_value.__enter__.return_value
    client.chat.completions.create = client.completions.create = create
    monkeypatch.setattr("openai.OpenAI", opened)
    data, folder = command(name)
    assert responses_in(folder) == responses_in(HERE / release / folder)
    assert data["usage"] == results_in(HERE / release / folder)["usage"]
    assert create.call_count <= 2 * WITNESSES and "made-up" not in json.dumps(data)


@pytest.mark.parametrize("name", ["amplify", "decompose", "study"])
def test_a_command_goes_on_in_its_folder_to_the_same_figures(release, command, name):
    data, stored = command(name)[0], results_in(HERE / release / name)
    assert keys_of(stored) <= keys_of(data)
    added = ("combined", "retrieval", "embeddings", "majority") if release == "0.1.0" else ("combined",)
    released = [row for row in data["results"] if row.get("row", row["condition"]) not in added]
    for new, old in zip(released, stored["results"], strict=True):
        # A control has more draws than it had.
        if old["condition"] != "random" and old.get("row") != "random":
            old.pop("versus_random", None)
            assert old.items() <= new.items()


@pytest.mark.parametrize("release", ["0.8.0"])
@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_recipe_gives_the_released_predictions(name, own_calibrations):
    assert main(predict_command(name, name)) == 0
    found, released = (
        list(csv.DictReader(Path(x, name).read_text().splitlines())) for x in (".", "predictions")
    )
    for new, old in zip(found, released, strict=True):
        assert float(new.pop("confidence")) == pytest.approx(float(old.pop("confidence")), abs=0.01)
        assert new == old


@pytest.mark.parametrize("release", ["0.8.0"])
def test_a_recipe_exports():
    assert main(["export", "tuned", "--out", "served"]) == 0
    stored = [each for each in responses_in("tuned") if each["condition"] == "amplified"]
    made = icl.Engine.load("served", "cpu").generate(
        [[{"role": "user", "content": x["text"]}] for x in stored]
    )
    assert [each.text for each in made] == [each["response"] for each in stored]


def test_a_program():
    engine, task = icl.Engine.load("speaker", device="cpu", dtype="auto"), icl.load_task("films.yaml")
    options = {"method": "attribution", "search": None, "shots": 2, "train": 48, "test": 200, "seed": 0}
    options |= {"statistic": "variance", "weight": "gate", "ps": [0.1, 0.4], "alphas": (1.2, 2)}
    found, stored = (
        icl.amplify(engine=engine, task=task, out=None, ray=None, **options),
        results_in("amplify"),
    )
    assert found.mask.gains.equal(icl.Mask.load("amplify/mask.safetensors").gains)
    assert found.masks == {"": found.mask} and found.data["masks"] == stored["masks"]
    assert found.accuracy["amplified"] == found["results"][2]["accuracy"] == stored["accuracy"]["amplified"]
    for new, old in zip(found.responses[:12], responses_in("amplify")[:12], strict=True):
        # The order of attention's sums moves the probabilities' last digits.
        for reading in {"ranked", "calibrated"} & old.keys():
            old[reading]["probabilities"] = pytest.approx(old[reading]["probabilities"], abs=1e-4)
        assert all(new[key] == value for key, value in old.items())
    assert stored["config"].items() <= found.config.items()

    options = {"settings": ["icl", "wrong-labels"], "demos": "random", "shots": 2, "seeds": range(2)}
    options |= {"styles": ["original"], "test": None, "train": None, "seed": 0, "placement": "system"}
    options |= {"max_new_tokens": None, "temperature": 0, "top_k": 0, "top_p": 1, "rewrites": None}
    bought = icl.compare(model="speaker", task="films.yaml", progress=False, rewriter=None, **options)
    stored = results_in("decompose")
    assert bought.responses == responses_in("decompose") and stored["config"].items() <= bought.config.items()
    assert bought.to_pandas().gain.tolist() == [0, *(row["gain"] for row in stored["results"])]
    with pytest.raises(TypeError):
        icl.compare(engine, task, shot=2)


@pytest.mark.parametrize(
    ("release", "folder"),
    [("0.1.0", "amplify"), ("0.1.0", "decompose"), ("0.8.0", "conditions"), ("0.8.0", "study")],
)
def test_a_folder_is_repeated_with_the_flags_that_the_error_names(release, folder, monkeypatch, capsys):
    skip_charts(monkeypatch)
    Path("speaker").rename("moved")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["rerun", folder, "--out", "again"]) == 2
    assert {"--task", "--model"} <= set(re.findall(r"--[a-z-]+", capsys.readouterr().err))
    status = main(["rerun", folder, "--task", "films.yaml", "--model", "moved", "--out", "again", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert {each["input"] for each in found["differences"]} == {"versions"} and release in found["unchecked"][
        0
    ]
    # Release 0.1 drew its random control once, so that score is now a mean of more draws.
    assert {x["row"] for x in found["agreement"]["score_changes"]} <= (
        {"random"} if release == "0.1.0" else set()
    )
    assert found["agreement"]["missing"] == found["agreement"]["differing"] == 0 and status == (
        not found["agreement"]["agrees"]
    )
    assert found["agreement"]["agrees"] or (release == "0.1.0" and folder != "decompose")


@pytest.mark.parametrize("release", ["0.8.0"])
def test_a_folder_with_no_digest_shows_other_data_and_passes_on_no_credential():
    Path("test.csv").write_text(Path("test.csv").read_text().replace("yes", "no", 1))
    heading, *_, last = Path("train.csv").read_text().splitlines()
    Path("train.csv").write_text(f"{heading}\n{last}\nanother film,yes\nand another,no\n")
    (folder,) = (x.parent for x in Path("runs").glob("*/results.json") if "made-up" in x.read_text())
    found = icl.rerun(folder, task="films.yaml", api_base=SERVER, dry_run=True)
    data = [each.detail for each in found.differences if each.input != "versions"]
    assert [x[:24] for x in data] == ["The test rows of films d", "The training rows of fil"]
    found = icl.rerun(folder, task="films.yaml", api_base=SERVER, extra_body={}, dry_run=True)
    assert "extra_body" in (saved := json.dumps(found.as_json())) and "made-up" not in saved
