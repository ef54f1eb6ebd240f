"""`report --latex` and `--pdf`, checked in what LaTeX and matplotlib really make."""

import subprocess
from dataclasses import replace

import pytest
from browsing import printed_text, program
from pypdf import PdfReader
from scripted import numbered_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import Notice
from icl_engine.report.charts.canvas import chart
from icl_engine.report.paper.latex import latex_tables
from icl_engine.report.paper.pdf import chart_pdf
from icl_engine.report.tables.run import Table
from icl_engine.tasks.task import Example

ICL = ("icl", "random", 5)
LABELS = ("a_b 5% & c\\d", "[x] #1 $y$ {z}")
# LaTeX's default font builds these signs from rules and symbols, which leave no text in a PDF.
WITH_EVERY_SIGN = r"\usepackage[T1]{fontenc}"


def report(*arguments):
    return main(["report", *map(str, arguments)])


def compiled(tex, preamble=""):
    """The text of a two-column paper that holds the file, which must compile with nothing in the margin."""
    paper = tex.with_name("paper.tex")
    opening = rf"\documentclass[twocolumn]{{article}}\usepackage{{booktabs,graphicx}}{preamble}"
    paper.write_text(rf"{opening}\begin{{document}}Tables:\input{{{tex.name}}}\end{{document}}")
    command = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", paper.name]
    done = subprocess.run(command, cwd=tex.parent, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "too large" not in done.stdout, done.stdout[-1500:]
    return printed_text(paper.with_suffix(".pdf"))


def assert_fit_for_a_paper(pdf):
    (page,) = PdfReader(pdf).pages
    assert float(page.mediabox.width) == pytest.approx(72 * 3.25, abs=0.01), pdf.name
    fonts = [font.get_object() for font in page["/Resources"]["/Font"].values()]
    assert fonts and all("/FontFile2" in x["/DescendantFonts"][0]["/FontDescriptor"] for x in fonts)


@pytest.mark.filterwarnings("ignore")
def test_a_run_whose_labels_hold_latexs_signs(tiny_engine, tmp_path):
    rows = [Example(f"50% of row_{i} \\input{{x}} " + "long " * 12, (LABELS[i % 2],)) for i in range(8)]
    task, run = (
        replace(numbered_task(LABELS, 2, 2), name="my_task&co", train=rows[:4], test=rows[4:]),
        tmp_path / "run",
    )
    options = {"reading": "ranked", "shots": 1, "seeds": 0, "placement": "turns"}
    accuracy = f"{100 * icl.compare(tiny_engine, task, out=run, **options).record.rows[1].accuracy:.1f}["
    assert report(run, "--latex", tmp_path / "tables.tex", "--pdf", tmp_path / "pdf") == 0
    text = compiled(tmp_path / "tables.tex", WITH_EVERY_SIGN)
    for shown in ("a_b5%&c\\d", "[x]#1$y${z}", "my_task&co", "50%ofrow_", "\\input{x}"):
        assert shown in text
    assert f"iclrandom1-shot,ranked{accuracy}" in compiled(tmp_path / "tables.tex")
    for name in ("accuracy", "factors", "confusion"):
        assert_fit_for_a_paper(tmp_path / f"pdf/{name}.pdf")
    assert "a_b5%&c\\d" in printed_text(tmp_path / "pdf/confusion.pdf")


def test_any_name_stays_a_cell_of_its_own_and_a_long_table_goes_on(tmp_path):
    names = ["[1cm]", "*star", "(lr)", "a--b", "<x|y>", "~^`'\"", "two\nlines", "é →", *map(str, range(80))]
    table = Table("100% of it", ["[Name]", "Gain"], [[name, "-1.5 [-3.0, +0.1]"] for name in names])
    (tmp_path / "tables.tex").write_text(latex_tables([(table, "About.")]), "utf-8")
    text = compiled(tmp_path / "tables.tex")
    assert all(f"{name}\u22121.5[\u22123.0,+0.1]" in text for name in [*names[:5], "79"])
    assert text.count("100%ofit(continued).About.") == 2 and text.count("[Name]") == 3


def test_long_texts_stay_on_the_page(tmp_path):
    rows = [
        [f"Dzi\u0119kuj\u0119 \u00abso\u00bb {'much more text ' * 19} end{number}", "1.0"]
        for number in range(10)
    ]
    (tmp_path / "tables.tex").write_text(latex_tables([(Table("Long", ["Text", "n"], rows), "")]), "utf-8")
    text = compiled(tmp_path / "tables.tex", WITH_EVERY_SIGN)
    assert all(f"end{number}" in text for number in range(10))


def test_hundreds_of_wide_tables_compile(tmp_path):
    table = Table("Wide", list("abcdef"), [["+10.0 [-10.0, +30.0]"] * 6])
    (tmp_path / "tables.tex").write_text(latex_tables([(table, "About.")] * 200))
    assert "Table200:" in compiled(tmp_path / "tables.tex")


def test_a_study_and_a_comparison_have_both(study, tmp_path):
    said = {ICL: ["rrrw" * 5], ("icl", "homo-random", 5): ["rooo" * 5]}
    folder = study({"a/my_model": dict.fromkeys(("r&d", "50%"), ("ooor" * 5, said))})
    assert report(folder, "--latex", tmp_path / "study.tex", "--pdf", tmp_path / "pdf") == 0
    text = compiled(tmp_path / "study.tex")
    assert (
        "iclrandom5-shot75.0[" in text
        and "r&d" in text
        and "Studytrial,ona/my" in text
        and "*marksacondition" in text
    )
    for name in ("mean-decompose-my_model", "factors-decompose-my_model"):
        assert_fit_for_a_paper(tmp_path / f"pdf/{name}.pdf")
    runs = [folder / "runs/0", folder / "runs/1"]
    assert report(*runs, "--out", tmp_path, "--latex", tmp_path / "both.tex") == 0
    assert all(f"Run{name}." in compiled(tmp_path / "both.tex") for name in "01")


def test_a_studys_charts_show_its_means(study, drawn):
    tasks = {"a": ("oowr" * 5, {ICL: ["rrrw" * 5]}), "b": ("fowr" * 5, {ICL: ["rorr" * 5]})}
    assert report(study({"model": tasks})) == 0
    scores, factors = ([bar.get_width() for bar in axes.patches] for axes in drawn)
    assert scores == pytest.approx([25, 75]) and factors == pytest.approx([25, 12.5, 12.5])


def test_saving_again_changes_nothing_and_results_are_never_replaced(script, tmp_path, capsys):
    run = script.decompose("ow", {})
    for _ in range(2):
        assert report(run, "--latex", tmp_path / "out/t.tex", "--pdf", tmp_path / "out") == 0
    assert not (tmp_path / "out/earlier").exists()
    assert report(run, "--latex", run / "results.json") == 2 and ".tex" in capsys.readouterr().err


def test_letters_that_the_font_lacks_are_named():
    with pytest.warns(Notice, match="lacks 日本,.*--svg"):
        chart_pdf(chart("name", "Title.", (1, 1), lambda axes: axes.set_xlabel("é 日本")))
    with pytest.warns(Notice, match="hold 日本, .*XeLaTeX"):
        latex_tables([(Table("é 日本", ["a"], [["b"]]), "")])
