import json
import shutil
from datetime import date

import pytest
from speakers import chat, make_speaker, skip_charts, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ArgumentError

TEMPLATE = (
    "  {% set form = '%d %b %Y' %}{{ strftime_now(form) if strftime_now is defined }} {{ tone | default('plain') }}\n"
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}\n\n"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = make_speaker(tmp_path_factory.mktemp("dated"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def rendered(folder, options=None):
    engine = icl.Engine.load(folder, "cpu", template_options=options)
    return engine.tokenizer.decode(engine.tokens_of(chat("good", system="")).tolist())


def test_by_default_the_date_is_fixed_and_thinking_is_off(folder):
    assert rendered(folder) == "26 Jul 2024 plain\ngood<think></think>"


@pytest.mark.parametrize("day", ["2025-06-01", date(2025, 6, 1)], ids=repr)
def test_any_option_can_be_given(folder, day):
    assert rendered(folder, {"enable_thinking": True, "date": day, "tone": "dry"}) == "01 Jun 2025 dry\ngood"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("enable_thinking", "names with values"),
        ({"date": "tomorrow"}, "YYYY-MM-DD"),
        ({"tone": object()}, "JSON"),
        ({"add_generation_prompt": False}, "add_generation_prompt is the engine's"),
    ],
    ids=["no mapping", "date", "no data", "reserved"],
)
def test_bad_options_are_refused(folder, options, named):
    with pytest.raises(ArgumentError, match=named):
        rendered(folder, options)


def test_an_option_that_the_template_does_not_read_is_named(folder):
    with pytest.warns(UserWarning, match="reads enable_thinkng"):
        assert rendered(folder, {"enable_thinkng": True}) == rendered(folder)


def test_they_are_recorded_and_no_stored_work_serves_other_options(folder, tmp_path, monkeypatch, capsys):
    skip_charts(monkeypatch)
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path)

    def run(*arguments):
        assert main([*arguments, "--device", "cpu", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    decompose = [
        "decompose",
        "films.yaml",
        "--model",
        str(folder),
        "--seeds",
        "0",
        "--placement",
        "turns",
        "--out",
    ]
    thinking = ["--template-options", '{"enable_thinking": true}']
    default, after, alone = (
        run(*decompose, "a"),
        run(*decompose, "a", *thinking),
        run(*decompose, "b", *thinking),
    )
    assert default["config"]["model_identity"]["template_options"] == {
        "enable_thinking": False,
        "date": "2024-07-26",
    }
    assert after["results"] == alone["results"] != default["results"]

    shutil.copytree(folder, "dated")
    (tmp_path / "study.yaml").write_text(
        "tasks: [films.yaml]\n"
        "models: [{model: ./dated, template_options: {date: 2025-06-01, enable_thinking: false}}]\n"
        "decompose: {seeds: [0], placement: turns}\n"
    )
    (listed,) = run("run", "study.yaml", "--out", "study", *thinking)["runs"]
    identity = icl.load_run(f"study/{listed['folder']}").config["model_identity"]
    assert identity["template_options"] == {"enable_thinking": True, "date": "2025-06-01"}

    assert main([*decompose, "c", "--api-base", "http://127.0.0.1:9/v1", *thinking]) == 2
    assert "extra_body" in capsys.readouterr().err
