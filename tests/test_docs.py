"""The manual's examples, run on a tiny model in place of the one that they name."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
from checkpoints import SMOL
from speakers import make_speaker, sentences

import icl_engine as icl
from icl_engine.cli.main import build_parser, main
from icl_engine.model.checkpoint import Checkpoint
from icl_engine.model.folder import Folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A command with one of these needs a server, a cluster, a GPU, a download or minutes. It is only parsed.
OUT_OF_REACH = re.compile(
    r"--api-base|--ray|cuda|--data-dir|run (decomposition|amplification|vectors)|^icl-engine (bench|eval)"
)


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
    Path("RUN").mkdir()
    config = Checkpoint(SMOL).config
    icl.Mask([[1.5] * config.neurons] * config.layers, model=SMOL).save("RUN/mask.safetensors")


def blocks(page):
    return re.findall(r"^```(\w+) ?(.*?)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, workplace):
    names = {}
    for language, file_name, text in blocks(page):
        if language == "python":
            exec(text, names)
        elif language == "yaml":
            Path(file_name or "task.yaml").write_text(text)
            assert file_name or icl.load_task("task.yaml").test
        elif language == "sh":
            for line in re.findall(r"^(?:\./dev )?(icl-engine .*)", text.replace("\\\n", ""), re.MULTILINE):
                arguments = shlex.split(line, comments=True)[1:]
                assert build_parser().parse_args(arguments)
                assert OUT_OF_REACH.search(line) or main(arguments) == 0, line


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
