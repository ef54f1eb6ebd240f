"""The manual's examples, run on a tiny model in place of the one that they name."""

import argparse
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from checkpoints import SMOL
from families import make_family
from release.record import reply
from speakers import make_speaker, sentences

import icl_engine as icl
from icl_engine.benchmark import machine, settings
from icl_engine.cli.main import build_parser, main
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.checkpoint.folder import Folder
from icl_engine.report.charts.canvas import Drawing

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
DATA = os.environ.get("ICL_ENGINE_DATA")
# What stands in for a cluster, a GPU, a download or hours of work. A later flag outweighs an earlier one.
STAND_INS = {
    r" --ray \S+": " --dry-run",
    r"--device cuda": f"--device cpu --data-dir {DATA} --train 2 --test 2",
    r"^icl-engine run (decomposition|vectors).*": rf"\g<0> --data-dir {DATA} --dry-run",
    r"^icl-engine bench(?!.*--workloads).*": r"\g<0> --workloads grid",
    r"^icl-engine bench(?!.*--shape).*": rf"\g<0> --data-dir {DATA} --prompts 1 --rounds 1",
    r"--shape \S+": "--shape tiny --prompts 1 --rounds 1",
    r"^icl-engine eval.*": r"\g<0> --include_path .",
}
PLACEHOLDERS = {"N": "1", "NAME": "grid", "CASE": "limit"}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return make_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture
def workplace(no_hub, speaker, tmp_path, monkeypatch):
    """A folder with the files that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Folder, "_download", lambda *_, **__: speaker)
    rows = [f"{text},{('yes', 'no')[i % 2]},a,{text},{i % 3 + 1}\n" for i, text in enumerate(sentences(40))]
    Path("tickets.csv").write_text("text,label,subject,body,queue\n" + "".join(rows))
    Path("examples").mkdir()
    shutil.copy("tickets.csv", "examples")
    shutil.copy(ROOT / "examples/new-tickets.csv", ".")
    Path("corrected-tickets.csv").write_text("text,prediction\nit is a film,yes\nthe film,no\n")
    Path("RUN").mkdir()
    config = Checkpoint(SMOL).config
    icl.Mask([[1.5] * config.neurons] * config.layers, model=SMOL).save("RUN/mask.safetensors")


@pytest.fixture
def stand_ins(workplace, monkeypatch):
    """A server and a benchmark of the harness, and no time spent on charts or on steady timings."""
    opened = MagicMock()
    opened.return_value.__enter__.return_value.chat.completions.create = reply
    monkeypatch.setattr("openai.OpenAI", opened)
    Path("anatomy.json").write_text(json.dumps([{"text": text} for text in sentences(7)]))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": "anatomy.json", "cache_dir": "cache"}}
    asked = {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": ["A", "B"],
        "doc_to_target": 0,
    }
    Path("anatomy.yaml").write_text(
        json.dumps({"task": "mmlu_anatomy", "test_split": "train"} | source | asked)
    )
    monkeypatch.setattr(machine.sustained, "__defaults__", (0,))
    monkeypatch.setattr(settings, "has_onednn", lambda _: False)
    monkeypatch.setattr("icl_engine.report.charts.canvas._drawn", lambda *_: Drawing(200, 100, ""))


def run_command(line, request):
    assert build_parser().parse_args(shlex.split(line)[1:])
    if line.startswith("icl-engine eval"):
        request.getfixturevalue("only_our_benchmarks")
    for pattern, stand_in in STAND_INS.items():
        line = re.sub(pattern, stand_in, line)
    if DATA or "--data-dir" not in line:
        assert main(shlex.split(line)[1:]) == 0, line


def blocks(page):
    return re.findall(r"^```(\w+) ?(.*?)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, stand_ins, request):
    names = {}
    for language, file_name, text in blocks(page):
        if language == "python":
            exec(text, names)
        elif language == "yaml":
            Path(file_name or "task.yaml").write_text(text)
            assert file_name or icl.load_task("task.yaml").test
        elif language == "sh":
            for line in re.findall(
                r"^(?:\./dev )?(icl-engine [^#\n]*)", text.replace("\\\n", ""), re.MULTILINE
            ):
                run_command(line, request)


def test_the_readme_shows_what_its_first_command_prints(tmp_path, monkeypatch, capsys):
    (_, _, command), (_, _, shown), *_ = blocks(PAGES[0])
    monkeypatch.chdir(ROOT)
    assert main([*shlex.split(command, comments=True)[2:], "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert set(shown.splitlines()) <= set(capsys.readouterr().out.splitlines())


def test_the_tutorials_table():
    task, page = (
        icl.load_task(ROOT / "examples/tickets.csv", None, "text", "label"),
        ROOT / "docs/tutorial.md",
    )
    assert (len(task.train), len(task.test), task.labels) == (36, 36, ("account", "billing", "delivery"))
    assert set(blocks(page)[1][2].splitlines()) <= set(
        (ROOT / "examples/tickets.csv").read_text().splitlines()
    )


class Parsed(Exception):
    pass


@pytest.mark.parametrize(
    "line", sorted({x for page in PAGES for x in re.findall(r"python (bench/[^`#\n]*)", page.read_text())})
)
def test_a_scripts_command_has_its_flags(line, monkeypatch):
    script, *arguments = (PLACEHOLDERS.get(word, word) for word in shlex.split(line))
    assert (ROOT / script).is_file()
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        raise Parsed(parse(parser, arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed):
        importlib.import_module(Path(script).stem).main()


def test_every_flag_that_is_named_exists():
    (commands,) = build_parser()._subparsers._group_actions
    known = {flag for parser in commands.choices.values() for flag in parser._option_string_actions}
    scripts = [*ROOT.glob("bench/**/*.py"), ROOT / "icl_engine/cli/eval.py"]
    known |= {flag for path in scripts for flag in re.findall(r'"(--[\w-]+)"', path.read_text())}
    known |= {
        "--num_fewshot",
        "--model_args",
        "--gen_kwargs",
        "--batch_size",
        "--use_cache",
        "--no-deps",
        "--target",
        "--weight-format",
    }  # others'
    for page in PAGES:
        assert set(re.findall(r"(?<=[ `])--\w[\w-]*", page.read_text())) <= known, page.name


def test_the_large_grid_example(speaker, workplace, capsys):
    described = {"instruction": "a", "files": {"train": "tickets.csv"}, "input": "text", "answer": "label"}
    Path("task.yaml").write_text(json.dumps(described))
    runpy.run_path(ROOT / "examples/large_grid.py")["main"](str(speaker), "task.yaml")
    printed = capsys.readouterr().out
    assert "600 cells" in printed and "amplified" in printed and icl.Mask.load("mask.safetensors").alpha > 1


@pytest.mark.parametrize(
    ("script", "arguments", "said"),
    [
        ("order_sensitivity", ["sample", 2], r"order +0 +1 +2 +3 +4 +5\n.*From \d+% to \d+%"),
        ("knock_out_heads", ["sample", 1], r"(layer +\d head +\d: .*){5}without random ones -\d"),
        (
            "mask_transfer",
            ["sample", "sample", 2, 2],
            r"with mask source.*have 16 in common, where chance gives \d",
        ),
    ],
)
def test_a_researchers_script(speaker, workplace, capsys, script, arguments, said):
    path = ROOT / f"examples/{script}.py"
    assert (
        set(re.findall(r"icl\.(\w+)", path.read_text())) <= set(icl.__all__)
        and "icl_engine." not in path.read_text()
    )
    runpy.run_path(path)["main"](str(speaker), *arguments)
    assert re.search(said, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    ("script", "arguments", "said"),
    [
        ("induction_heads", ["sample"], r"Induction heads: \d\.\d .*Without random 5: \d+% "),
        ("label_anchors", ["sample"], r"Label words, last 1 layers, first token kept: word loyalty \d+%"),
        (
            "indirect_objects",
            [],
            r"last token, by layer: \S+ \S+ 1\.00",
        ),
    ],
)
def test_a_script_that_repeats_a_published_result(tmp_path, monkeypatch, capsys, script, arguments, said):
    monkeypatch.chdir(tmp_path)
    run = runpy.run_path(ROOT / f"examples/{script}.py")["main"]
    run.__globals__.update(
        TOP=2, ROWS=2, DEPTH=1, NAMES=("good", "bad"), SENTENCE="the {} and {} film was {} it"
    )
    run(str(make_family(tmp_path / "model", "gpt2")), *arguments)
    assert re.search(said, capsys.readouterr().out, re.DOTALL) and Path(f"{script}.png").stat().st_size


def test_the_lambada_example(tmp_path, monkeypatch, capsys, only_our_benchmarks):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [json.dumps({"context": text, "continuation": "good"}) for text in sentences(3)]
    Path("rows.jsonl").write_text("\n".join(rows))
    models = [str(make_family(tmp_path / family, family)) for family in ("gpt2", "gpt_neox")]
    runpy.run_path(ROOT / "examples/lambada.py")["main"]("rows.jsonl", models)
    assert capsys.readouterr().out.count("0 answers differ, and log-probabilities by 0.000") == 2
