"""`revision=` and `--revision`, on a Hub cache whose commits have different weights, and with the Hub out of reach."""

import json
import re
import shutil
import sys
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from checkpoints import load_reference, make_checkpoint
from huggingface_hub import constants
from huggingface_hub.errors import RevisionNotFoundError
from peft import LoraConfig, get_peft_model
from processes import write_table
from safetensors.torch import load_file
from scripted import Scripted, numbered_task

import icl_engine as icl
from icl_engine.benchmark.models import open_setup
from icl_engine.cli import options
from icl_engine.cli.main import build_parser, main
from icl_engine.errors import ArgumentError, MaskError, ModelError
from icl_engine.execution.opening import open_session
from icl_engine.execution.ray.workers import Workers, _Worker
from icl_engine.execution.store import open_store
from icl_engine.experiments.compare.rewrites import STYLES, read_rewrites, rewrite
from icl_engine.harness import EngineLM
from icl_engine.model.checkpoint.checkpoint import Checkpoint

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("hub", "own_calibrations")]
MODEL = "some/model"
COMMITS = {"main": "a" * 40, "step1": "b" * 40, "step2": "c" * 40}
TASK = numbered_task(("yes", "no"), train=8, test=2)
TABLE = "table.csv --input text --answer label"
QUICK = {"shots": 1, "reading": "free", "max_new_tokens": 2, "placement": "turns"}
STUDY = """
tasks: {task: table.csv, input: text, answer: label}
decompose: {shots: 1, seeds: 0, test: 2, reading: free, max_new_tokens: 2, placement: turns%s}
models: [%s]
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The files of each branch."""
    return {name: make_checkpoint(tmp_path_factory.mktemp(name), seed=at) for at, name in enumerate(COMMITS)}


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    """Gives a function that points a branch of a repository at a commit, which holds the files of a folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("icl_engine.report.page.write_report", lambda *_, **__: None)
    write_table(tmp_path / "table.csv", 12)

    def push(branch, commit, folder, name=MODEL):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    for branch, commit in COMMITS.items():
        push(branch, commit, folders[branch])
    return push


def run(line):
    return main(line.split())


def read(path):
    return json.loads(Path(path).read_text())


def weights(source):
    return Checkpoint(source).fingerprint


def study(models, flags="", more=""):
    Path("study.yaml").write_text(STUDY % (more, models))
    return run(f"run study.yaml --device cpu --out out {flags}")


@pytest.mark.parametrize(("revision", "branch"), [(None, "main"), ("step1", "step1"), ("c" * 40, "step2")])
def test_a_branch_or_a_commit_gives_its_weights(folders, revision, branch):
    engine = icl.Engine.load(MODEL, "cpu", revision=revision)
    assert (engine.checkpoint.revision, engine.checkpoint.commit) == (revision, COMMITS[branch])
    local = icl.Engine.load(folders[branch], "cpu")
    assert engine.next_token_logits([[3, 4, 5]])[0].equal(local.next_token_logits([[3, 4, 5]])[0])
    assert local.checkpoint.commit is None


@pytest.mark.parametrize("revision", ["step9", "d" * 40])
def test_a_revision_that_is_not_cached_does_not_become_main(revision):
    with pytest.raises(ModelError, match=f"{MODEL} .*revision '{revision}'"):
        icl.Engine.load(MODEL, "cpu", revision=revision)


def test_a_revision_that_the_hub_lacks(monkeypatch):
    refusal = RevisionNotFoundError("404", response=MagicMock())
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", MagicMock(side_effect=refusal))
    with pytest.raises(ModelError, match=f"{MODEL} has no revision 'step9'"):
        Checkpoint(MODEL, "step9")


def test_only_a_hub_id_takes_a_revision(tiny, tiny_engine):
    for model, said in [(tiny, "is a folder"), (tiny_engine, "Engine.load"), (Scripted(), "remote model")]:
        for call in (icl.amplify, icl.compare):
            with pytest.raises(ArgumentError, match=said):
                call(model, TASK, revision="step1")
    with pytest.raises(ArgumentError, match=r"Engine\.load"):
        EngineLM(tiny_engine, revision="step1")
    for model, revision, said in [(tiny, "main", "is a folder"), (MODEL, "", "not ''"), (MODEL, 1, "not 1")]:
        with pytest.raises(ArgumentError, match=said):
            icl.Engine.load(model, revision=revision)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("decompose --api-base http://127.0.0.1/v1", "remote model has no revision"),
        ("bench --shape tiny", "--shape has random weights"),
        *((f"{name} --model {MODEL}", "'step9'") for name in ("amplify", "decompose", "check", "bench")),
    ],
)
def test_commands_refuse(capsys, line, said):
    assert run(f"{line} --revision step9") == 2
    assert said in capsys.readouterr().err


def test_an_adapters_revision_is_its_own_and_its_base_keeps_the_one_named(hub, folders):
    for seed, branch in enumerate(("main", "step2")):
        torch.manual_seed(seed)
        config = LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
        adapted = get_peft_model(load_reference(folders["step1"]), config)
        adapted.save_pretrained(branch)
        settings = Path(branch, "adapter_config.json")
        settings.write_text(
            json.dumps(read(settings) | {"base_model_name_or_path": MODEL, "revision": "step1"})
        )
        hub(branch, str(seed) * 40, branch, "some/adapter")
    opened = Checkpoint("some/adapter", "step2")
    assert (opened.commit, opened.base.commit) == ("1" * 40, COMMITS["step1"])
    assert opened.fingerprint == weights("step2") != weights("some/adapter")
    with pytest.raises(ModelError, match="'step1'"):  # a branch of the base alone
        Checkpoint("some/adapter", "step1")


@pytest.mark.parametrize("revision", [None, "step1"])
def test_a_run_and_its_mask_reopen_their_commit_after_the_branch_has_moved(hub, folders, capsys, revision):
    branch = revision or "main"
    found = icl.amplify(MODEL, TASK, revision=revision, method="random-fixed", out="run", **QUICK)
    assert (found["model"], found["revision"], found["commit"]) == (MODEL, revision, COMMITS[branch])
    assert found.mask.fingerprint == weights(folders[branch])
    assert (f"{MODEL}@step1" in repr(found)) == (COMMITS[branch] in repr(found)) == bool(revision)
    expected = found.predict(["good"], model=folders[branch])
    assert run(f"export run/mask.safetensors --model {folders[branch]} --out expected") == 0

    hub(branch, COMMITS["step2"], folders["step2"])
    assert icl.load_run("run").predict(["good"]) == expected
    assert run(f"predict run table.csv --input text --model {MODEL}") == 0
    for at, source in enumerate(("run", "run/mask.safetensors")):
        assert (
            run(f"export {source} --out whole{at}") == run(f"export {source} --format ia3 --out ia3{at}") == 0
        )
        assert weights(f"whole{at}") == weights("expected")
        assert read(f"ia3{at}/adapter_config.json")["revision"] == COMMITS[branch]
    for line in ("predict run table.csv --input text", "export run", "export run/mask.safetensors"):
        assert run(f"{line} --revision step2 --out other.csv") == 2
        assert "another model" in capsys.readouterr().err
    assert run("predict run table.csv --api-base http://127.0.0.1/v1 --revision step1") == 2
    assert "remote model has no revision" in capsys.readouterr().err
    with pytest.raises(MaskError, match=f"{MODEL}@{COMMITS[branch]}.*{MODEL}@{COMMITS['step2']}"):
        icl.Engine.load(MODEL, "cpu", revision=branch).next_token_logits([[3]], mask=found.mask)


def test_a_run_whose_commit_is_gone_takes_another_with_the_same_files(hub, folders, capsys):
    icl.compare(MODEL, TASK, revision="step1", seeds=0, out="run", **QUICK)
    shutil.rmtree(Checkpoint(MODEL, "step1").folder)
    hub("step1", "d" * 40, folders["step1"])
    assert run("predict run table.csv --input text") == 2
    assert "--model or --revision" in capsys.readouterr().err
    assert run("predict run table.csv --input text --revision step1") == 0


def test_each_revision_has_its_run_folder_and_a_run_without_one_keeps_its_name():
    def folder(*flags):
        return options.run_folder(build_parser().parse_args(["amplify", *flags]), "sample").name

    assert folder() == "amplify-sample-ee3ea4e9"
    assert len({folder(), folder("--revision", "step1"), folder("--revision", "step2")}) == 3


def test_the_rewriter_does_not_take_the_models_revision(tiny):
    flags = "--shots 1 --seeds 0 --test 2 --reading free --max-new-tokens 2 --placement turns --out run"
    assert run(f"decompose {TABLE} --model {MODEL} --revision step1 --rewriter {tiny} {flags}") == 0
    assert read("run/results.json")["commit"] == COMMITS["step1"]


def test_one_revision_does_not_take_the_rewrites_of_another():
    for revision in ("step1", "step2"):
        with open_store(None) as store, open_session(MODEL, store, revision=revision) as session:
            rewrite(session, [(next(iter(STYLES)), "good")], Path("rewrites.yaml"), 2)
    assert [entry.model for entry in read_rewrites(Path("rewrites.yaml"))] == [
        f"{MODEL}@step1",
        f"{MODEL}@step2",
    ]


def test_a_ray_worker_opens_the_drivers_commit(hub, folders, monkeypatch):
    ray = MagicMock()
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 1}, "NodeManagerHostname": "node"}]
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr("icl_engine.execution.ray.workers._pinned_to", lambda _: None)
    Workers(Checkpoint(MODEL, "step1"), "auto", "cpu", "auto", "auto")._start()
    hub("step1", COMMITS["step2"], folders["step2"])
    setup, host, _ = ray.remote()().options().remote.call_args.args
    assert _Worker(setup, host, torch.get_num_threads()).engine.checkpoint.fingerprint == weights(
        folders["step1"]
    )


def test_both_sides_of_a_benchmark_have_the_revision(folders):
    with open_setup(TASK, MODEL, device="cpu", revision="step1") as setup:
        assert setup.engine.checkpoint.fingerprint == weights(folders["step1"])
        assert setup.baseline.model.lm_head.weight.equal(load_reference(folders["step1"]).lm_head.weight)


def test_the_harness_takes_and_records_a_revision(hub, folders):
    hub("3000", COMMITS["step1"], folders["step1"])
    info = EngineLM.create_from_arg_string(f"pretrained={MODEL},revision=3000,device=cpu").get_model_info()
    assert (info["model_revision"], info["model_sha"]) == ("3000", COMMITS["step1"])
    assert info["model_fingerprint"] == weights(folders["step1"])


@pytest.mark.parametrize(
    ("flags", "branch"),
    [
        (f"--model {MODEL} --revision step2", "step2"),
        ("--mask mask.safetensors", "step1"),
        ("--mask mask.safetensors --model_args revision=step2", "step2"),
    ],
)
def test_eval_opens_the_revision_or_the_masks_commit(tiny_engine, monkeypatch, flags, branch):
    gains = torch.ones(tiny_engine.config.layers, tiny_engine.config.neurons)
    icl.Mask(gains, model=MODEL, commit=COMMITS["step1"]).save("mask.safetensors")
    monkeypatch.setattr("lm_eval.__main__.HarnessCLI.execute", execute := MagicMock())
    assert run(f"eval --tasks any {flags}") == 0
    opened = EngineLM.create_from_arg_obj(execute.call_args.args[0].model_args)
    assert opened.engine.checkpoint.commit == COMMITS[branch]


@pytest.mark.parametrize(
    ("models", "flags", "expected"),
    [
        (
            "{model: some/model, name: m, revisions: [step1, step2]}, {model: some/model, revision: main}",
            "",
            {"m@step1": "step1", "m@step2": "step2", "some/model@main": "main"},
        ),
        (
            "{model: some/model, name: early, revision: step1}",
            "--revision step2 --revision main",
            {"some/model@step2": "step2", "some/model@main": "main"},
        ),
        (
            "other/model, {model: some/model, revisions: [step1, step2]}",
            "--model some/model",
            {"some/model@step1": "step1", "some/model@step2": "step2"},
        ),
    ],
)
def test_a_study_has_a_model_for_each_revision(folders, models, flags, expected):
    assert study(models, flags) == 0
    data = read("out/results.json")
    assert {row["model"] for row in data["results"]} == set(expected)
    assert {x["name"]: x["commit"] for x in data["config"]["models"]} == {
        name: COMMITS[branch] for name, branch in expected.items()
    }
    used = {
        x["model"]: read(Path("out", x["folder"], "recipe.json"))["model"]["weights"] for x in data["runs"]
    }
    assert used == {name: weights(folders[branch]) for name, branch in expected.items()}


@pytest.mark.parametrize(
    ("models", "more", "said"),
    [
        ("{model: some/model, revisions: [step1, step9]}", "", "'step9'"),
        ("{model: some/model, revisions: []}", "", "revisions"),
        ("{model: some/model, revision: main, revisions: [step1]}", "", "not both"),
        ("{model: m, api_base: 'http://127.0.0.1/v1', revision: step1}", "", "remote model has no revision"),
        ("{model: ., revision: step1}", "", "is a folder"),
        ("some/model", ", rewriter: {model: some/model, revisions: [step1]}", "the rewriter is one model"),
    ],
)
def test_a_study_is_refused_before_its_first_run(capsys, models, more, said):
    assert study(models, more=more) == 2
    assert said in capsys.readouterr().err and not Path("out").exists()


def test_a_study_warns_of_revisions_that_hold_the_same_weights(hub, folders, capsys):
    hub("step3", "d" * 40, folders["step1"])
    with warnings.catch_warnings(action="always"):
        assert study("{model: some/model, revisions: [step1, step2, step3]}") == 0
    said = re.findall(
        r"revisions (\w+) and (\w+) of some/model have the same weights", capsys.readouterr().err
    )
    assert said == [("step1", "step3")]


def test_a_branch_that_holds_pickled_weights_alone(hub, folders, tmp_path):
    folder = shutil.copytree(folders["step1"], tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub("step3", "d" * 40, folder)
    assert Checkpoint(MODEL, "step3").fingerprint == Checkpoint(folders["step1"]).fingerprint


def test_a_rerun_opens_the_recorded_commit(hub, folders):
    icl.compare(MODEL, TASK, revision="step1", seeds=0, out="run", **QUICK)
    hub("step1", COMMITS["step2"], folders["step2"])
    found = icl.rerun("run", "again", task=TASK)
    assert found.agreement.agrees and not found.differences
    assert [read("again/results.json")[key] for key in ("revision", "commit")] == ["step1", COMMITS["step1"]]
    moved = [x.detail for x in icl.rerun("run", task=TASK, revision="step1", dry_run=True).differences]
    assert moved[0] == f"The commit of {MODEL} was {COMMITS['step1']}, and is {COMMITS['step2']}."
    assert "differs in its weights" in moved[1]


@pytest.mark.parametrize("base", [MODEL, "base"])
def test_a_rerun_opens_an_adapters_base_where_it_was(hub, folders, base, tmp_path, monkeypatch):
    shutil.copytree(folders["main"], "base")
    adapted = get_peft_model(load_reference("base"), LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    config = read("adapter/adapter_config.json") | {"base_model_name_or_path": base}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    icl.compare("adapter", TASK, seeds=0, out="run", **QUICK)
    hub("main", COMMITS["step2"], folders["step2"])
    monkeypatch.chdir("hub")
    found = icl.rerun(tmp_path / "run", tmp_path / "again", task=TASK)
    assert found.agreement.agrees and not found.differences


def test_a_rerun_opens_the_encoders_recorded_commit_and_embeds_again(hub, folders, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    hub("main", "d" * 40, folders["step1"], "some/encoder")
    icl.compare(MODEL, TASK, demos="retrieval", encoder="some/encoder", out="run", **QUICK)
    assert read("run/results.json")["inputs"]["encoder"]["origin"]["commit"] == "d" * 40
    hub("main", "e" * 40, folders["step2"], "some/encoder")
    monkeypatch.setattr("numpy.load", None)  # which reads the cache of embeddings
    found = icl.rerun("run", "again", task=TASK)
    assert found.agreement.agrees and not found.differences
    assert read("again/recipe.json")["encoder"] == read("run/recipe.json")["encoder"]
    for name, differing in (("step1", []), ("step2", ["encoder"])):
        found = icl.rerun("run", task=TASK, encoder=str(folders[name]), dry_run=True)
        assert [x.input for x in found.differences] == differing
