"""`icl-engine export RUN`: a bare user message gets the engine's answer."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.request import Request, urlopen

import llama_cpp
import pytest
from checkpoints import make_checkpoint
from oracle import edit_json
from speakers import make_inst_tokenizer, make_speaker, skip_charts, write_task
from transformers import AutoModelForCausalLM, AutoTokenizer

import icl_engine as icl
from icl_engine.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
AWKWARD = 'Say {{ 1 + 1 }} {% if %} "it\'s" \\n \\ {# é #}\n```\n<b>%s</b>'


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return icl.Engine.load(make_speaker(tmp_path_factory.mktemp("speaker")), "cpu")


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_charts(monkeypatch)
    return replace(icl.load_task(write_task(tmp_path, test=5)), instruction=AWKWARD)


def amplified(engine, task, **options):
    return icl.amplify(engine, task, out="run", **{"train": 4, "shots": 2, "reading": "free"} | options)


def responses(run, condition):
    return [x["response"].strip() for x in run.responses if x["condition"] == condition]


def served_tokens(folder, text):
    chat = [{"role": "user", "content": text}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("placement", "condition"), [("turns", "amplified"), ("plain", "amplified"), ("user", "few-shot")]
)
def test_transformers_gives_the_engines_answers(speaker, task, placement, condition):
    run = amplified(speaker, task, placement=placement)
    assert main(["export", "run", "--condition", condition]) == 0
    model, tokenizer = (x.from_pretrained("run/checkpoint") for x in (AutoModelForCausalLM, AutoTokenizer))
    for example, expected in zip(task.test, responses(run, condition), strict=True):
        inputs = served_tokens("run/checkpoint", f"{example.text} \n").convert_to_tensors("pt", True)
        assert inputs.input_ids[0].tolist() == speaker.tokens_of(run.prompt(example.text, condition)).tolist()
        made = model.generate(**inputs)[0, inputs.input_ids.shape[1] :]
        assert tokenizer.decode(made, skip_special_tokens=True).strip() == expected


@pytest.mark.parametrize(
    ("family", "placement"), [("llama-2", "turns"), ("mistral", "turns"), ("mistral-3", "plain")]
)
def test_other_templates_give_the_engines_tokens(task, family, placement):
    engine = icl.Engine.load(make_checkpoint(Path("model"), tokenizer=make_inst_tokenizer(family)), "cpu")
    run = amplified(engine, task, method="random-fixed", placement=placement, test=1, max_new_tokens=2)
    assert main(["export", "run", "--out", "served"]) == 0
    assert served_tokens("served", "the film").input_ids == engine.tokens_of(run.prompt("the film")).tolist()


@pytest.mark.parametrize("format", ["checkpoint", "ia3"])
def test_the_card_has_the_labels_the_scores_and_code_that_runs(speaker, task, monkeypatch, capsys, format):
    run = amplified(speaker, task)
    assert main(["export", "run", "--format", format]) == 0
    card = Path("run", format, "README.md").read_text("utf-8")
    assert "```text\nyes\nno\n```" in card and f"{AWKWARD}\nMethod: tuned\n````" in card
    assert re.search(rf"amplified +{100 * run.accuracy['amplified']:.1f}", card) and speaker.name not in card
    monkeypatch.chdir(Path("run", format))
    capsys.readouterr()
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], {})
    (expected,) = speaker.generate([run.prompt("Your text here.")], mask=run.mask)
    assert capsys.readouterr().out == expected.text.strip() + "\n"


def test_what_no_checkpoint_can_do_is_refused(speaker, task, capsys):
    amplified(speaker, replace(task, instruction="Stop at <|im_end|>."))
    for condition, cause in (("retrieval", "icl-engine predict"), ("amplified", "control token")):
        assert main(["export", "run", "--condition", condition, "--out", "served"]) == 2
        assert cause in capsys.readouterr().err and not list(Path().glob("*served*"))


def test_a_template_and_a_given_mask_go_along_and_label_words_do_not(speaker, task, capsys):
    mask = icl.Mask.top(icl.neuron_scores(speaker, [], "random"), 0.3, 2)
    own = {"template": "{{Q}} {input}\nA: {answer}", "label_words": "original,flipped", "masks": {"m": mask}}
    run, name = (
        icl.compare(speaker, task, settings="zero-shot", out="run", **own),
        "zero-shot with mask m ({} labels)",
    )
    assert main(["export", "run", "--condition", name.format("flipped")]) == 2
    assert "cannot turn them back" in capsys.readouterr().err
    assert main(["export", "run", "--condition", name.format("original")]) == 0
    tokens = served_tokens("run/checkpoint", "the film").input_ids
    assert tokens == speaker.tokens_of(run.prompt("the film", name.format("original"))).tolist()
    exported = icl.Engine.load("run/checkpoint", "cpu").next_token_logits([tokens])
    assert exported.allclose(speaker.next_token_logits([tokens], mask), atol=1e-3)
    assert not exported.allclose(speaker.next_token_logits([tokens]), atol=1e-2)


def test_llama_cpps_server_gives_the_engines_answers(smol_engine, task):
    if not llama_cpp.find_server():
        pytest.skip("llama-server is not on PATH, and LLAMA_SERVER does not name it")
    run = amplified(smol_engine, task, method="random-fixed", shots=1, train=2, test=2, max_new_tokens=6)
    assert main(["export", "run"]) == 0
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with llama_cpp.serve(
        llama_cpp.write_gguf("run/checkpoint", "model.gguf"), "--jinja", "-c", "512", *exact
    ) as url:
        for each in (x for x in run.responses if x["condition"] == "amplified"):
            content = [{"type": "text", "text": each["text"]}] if each["index"] else each["text"]
            body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 6})
            with urlopen(
                Request(f"{url}/chat/completions", body.encode(), {"Content-Type": "application/json"})
            ) as file:
                reply = json.load(file)
            assert reply["usage"]["prompt_tokens"] == len(smol_engine.tokens_of(run.prompt(each["text"])))
            assert reply["choices"][0]["message"]["content"].strip() == each["response"].strip()


def test_a_message_in_parts_is_the_same_prompt_and_its_text_stays_text(speaker, task):
    amplified(speaker, task, method="random-fixed")
    assert main(["export", "run", "--out", "served"]) == 0
    parts = [{"type": "text", "text": " the "}, {"type": "text", "text": "film"}]
    assert served_tokens("served", parts) == (plain := served_tokens("served", "the film"))
    (end,) = speaker.end_tokens
    assert served_tokens("served", "the <|im_end|> film").input_ids.count(end) == plain.input_ids.count(end)
    with pytest.raises(Exception, match="text alone"):
        served_tokens("served", [{"type": "image"}])


@pytest.mark.parametrize("format", ["checkpoint", "ia3"])
def test_an_export_decodes_as_the_run_did_whatever_the_sources_settings(
    speaker, task, monkeypatch, capsys, format
):
    folder = shutil.copytree(speaker.name, Path("model"))
    unusual = {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(3, 329, 2)), "num_beams": 3}
    edit_json(folder / "generation_config.json", **unusual, min_new_tokens=9)
    run = amplified(folder, task, method="random-fixed")
    assert main(["export", "run", "--format", format]) == 0
    monkeypatch.chdir(Path("run", format))
    capsys.readouterr()
    exec(re.search("```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], {})
    (expected,) = speaker.generate([run.prompt("Your text here.")], mask=run.mask)
    assert capsys.readouterr().out == expected.text.strip() + "\n"
