import io
import re
import sys

import pytest

from icl_engine.cli.main import main
from icl_engine.report.frames import notebook_html, results_frame
from icl_engine.report.tables.run import Table, summary_tables
from icl_engine.report.terminal import print_results, results_text, table_text
from icl_engine.results.folder import read_results


def lines_of(folder):
    return [" ".join(line.split()) for line in results_text(read_results(folder)).splitlines()]


def test_the_table_of_amplify(clear_win):
    lines = lines_of(clear_win)
    for expected in (
        "zero-shot 20.0 [13.3, 28.9] - 0 100",
        "amplified 80.0 [71.1, 86.7] +60.0 [+45.7, +72.0] 48 100",
        "amplified +50.0 +20.0 -10.0",
        "Backend cpu-native",
        "Commonest answer 50.0% of the test examples",
        "Gap closed 150% of few-shot's gain",
        "Gain over random +60.0 [+45.7, +72.0] points",
        "Prompt tokens saved 62.5% against few-shot",
        "Mask attribution, p = 0.2, alpha = 1.1,",
        "Race's loss bound 4.2 points",
    ):
        assert any(line.startswith(expected) for line in lines), expected


def test_the_table_of_decompose(script):
    lines = lines_of(script.decompose("rrrwwwwwwwoo", {("icl", "homo-random", 5): ["rwwwwwrrrrro"]}))
    assert "Condition ISIF New ISIF R2R W2W W2R R2W Both ISIF" in lines
    assert "icl homo-random 5-shot* 91.7 8.3 10.0 30.0 40.0 20.0 10" in lines
    assert "Tokens used 1,234,567 in prompts, 890 in responses" in lines
    assert any(line.startswith("* marks") for line in lines)


def test_an_open_task_with_groups(script):
    task = script.task(4, kind="open", groups=("algebra", "law"))
    lines = lines_of(script.amplify(["so good", "no", "good", "no"], "rrrr", "rwrr", "wwww", task))
    assert "zero-shot 50.0" in lines[lines.index("Condition Contains") :]
    assert "law 2 0.0 100.0 (+100.0) 50.0 (+50.0) 0.0 (+0.0)" in lines
    assert not any("Discrimination" in line for line in lines)


def test_the_widest_figures_fit_80_columns_whole(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    task = script.task(120, groups=("high_school_government_and_politics", "law"))
    runs = {("wrong-labels", "hetero-retrieval", shots): ["r" * 119 + "-"] for shots in (7, 10, 15, 20)}
    data = read_results(script.decompose("w" * 120, runs, task))
    print_results(data)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80 and "…" not in text
    for table in summary_tables(data):
        for row in table.rows:
            assert re.search(" +".join(map(re.escape, row[1:])) + "$", text, re.MULTILINE)


def test_a_table_too_wide_grows():
    text = table_text(Table("Wide", ["Name", *"abcdefgh"], [["x", *["+100.0 [+99.0, +100.0]"] * 8]]))
    assert text.count("+100.0 [+99.0, +100.0]") == 8


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text(script, monkeypatch, encoding):
    name = "[/b][red]:smile:\x1b[2J\x9b\r\ud800é"
    folder = script.amplify(*["rw"] * 4, script.task(2, name, groups=(name,)), notes=[name])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), encoding, write_through=True))
    assert main(["report", str(folder)]) == 0
    text = output.getvalue().decode(encoding)
    assert text.count(r"[/b][red]:smile:\x1b[2J\x9b\r\ud800") >= 2 and text.replace("\n", "").isprintable()


def test_the_frame_has_a_row_of_plain_numbers_for_each_condition(script):
    data = read_results(script.decompose("oorw", {("icl", "random", 5): ["rrrw", "rwrw"], ("di",): ["----"]}))
    frame = results_frame(data).set_index("condition")
    assert list(frame.index) == ["zero-shot", "icl random 5-shot", "di"]
    row = frame.loc["icl random 5-shot"]
    assert (row.accuracy, row.gain, row.label_space, row.shots, row.r2r) == (0.625, 0.375, 0.375, 5, 0.5)
    assert (row.gain_low, row.gain_high) == data.rows[1].gain_interval
    assert frame.accuracy.isna().tolist() == [False, False, True] and frame.contains.dtype == float


def test_a_notebook_shows_the_tables_and_escapes_names(script):
    html = notebook_html(read_results(script.amplify(*["rw"] * 4, script.task(2, "<b>x"))))
    assert "<td>50.0 [9.5, 90.5]</td>" in html and "&lt;b&gt;x" in html and "<b>" not in html
