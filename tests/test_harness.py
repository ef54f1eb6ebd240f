"""`EngineLM` beside `HFLM`, through lm-evaluation-harness's own evaluator, on local task files."""

import csv
import json
import shutil

import lm_eval
import pytest
from checkpoints import hooked, make_checkpoint
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string
from oracle import edit_json, random_gains
from speakers import make_inst_tokenizer, sentences

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.harness import EngineLM

NEAR = 1e-3
ACCURACY = [{"metric": "acc"}, {"metric": "acc_norm"}]
MMLU = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{question}}\nA. {{A}}\nB. {{B}}\nC. {{C}}\nD. {{D}}\nAnswer:",
    "doc_to_choice": list("ABCD"),
    "doc_to_target": "{{'ABCD'.index(answer)}}",
    "fewshot_split": "dev",
    "fewshot_config": {"sampler": "first_n"},
    "num_fewshot": 2,
    "metric_list": ACCURACY,
}
STORIES = {
    "output_type": "multiple_choice",
    "doc_to_text": "story",
    "doc_to_choice": "{{[first, second]}}",
    "doc_to_target": "right",
    "metric_list": ACCURACY,
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_text": "Sentence: {{story}}\nLabel:",
    "doc_to_target": "first",
    "generation_kwargs": {"until": ["\n", "e", "<|im_end|>"], "max_gen_toks": 12},
    "metric_list": [{"metric": "exact_match"}],
}
PERPLEXITY = {
    "output_type": "loglikelihood_rolling",
    "doc_to_text": "",
    "doc_to_target": "{{(story + ' ') * 5}}",
    "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
}
TASKS = ["mmlu_films", "mmlu_words", "stories", "writing", "texts"]


def write_task(folder, name, settings, **splits):
    for split, rows in splits.items():
        (folder / f"{name}-{split}.json").write_text(json.dumps(rows))
    files = {split: str(folder / f"{name}-{split}.json") for split in splits}
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
    }
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | source | settings))


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for seed, name in enumerate(TASKS[:2]):
        choices = {"A": "good", "B": "bad", "C": "yes", "D": "no"}
        rows = [{"question": x, "answer": "ABCD"[i % 4]} | choices for i, x in enumerate(sentences(8, seed))]
        write_task(folder, name, MMLU | {"description": f"{name}\n\n"}, dev=rows[:2], test=rows[2:])
    endings = zip(sentences(6), sentences(6, 1), sentences(6, 2), strict=True)
    rows = [
        {"story": a + " " * (len(a) % 2), "first": b, "second": c, "right": len(b) % 2} for a, b, c in endings
    ]
    for name, settings in zip(TASKS[2:], (STORIES, WRITING, PERPLEXITY), strict=True):
        write_task(folder, name, settings, test=rows)
    return folder


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return make_checkpoint(
        tmp_path_factory.mktemp("mistral"), "mistral", tokenizer=make_inst_tokenizer("mistral")
    )


def evaluate(model, folder, names=TASKS, **settings):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0, **settings)


def responses(results):
    """Each request's text or log-probability, and whether a continuation is greedy."""
    found = [resp for task in results["samples"].values() for sample in task for (resp,) in sample["resps"]]
    return [value for resp in found for value in (resp if isinstance(resp, tuple) else [resp])]


def assert_same(ours, theirs):
    assert responses(ours) == pytest.approx(responses(theirs), abs=NEAR)
    for name, metrics in theirs["results"].items():
        figures = {key: value for key, value in metrics.items() if isinstance(value, float)}
        assert figures and {key: ours["results"][name][key] for key in figures} == pytest.approx(
            figures, rel=NEAR
        )


def ask(method, *requests):
    return method([Instance("loglikelihood", {}, request, 0) for request in requests])


@pytest.mark.filterwarnings("ignore:.*(lose their start|refuses a system message)")
@pytest.mark.parametrize(
    ("model", "arguments", "settings"),
    [
        ("tiny", {"max_length": 30}, {}),
        ("tiny", {}, {"apply_chat_template": True, "system_instruction": "it is a film"}),
        ("mistral", {}, {}),
        ("mistral", {}, {"apply_chat_template": True, "system_instruction": "it is a film"}),
    ],
)
def test_the_same_metrics_and_answers_as_hflm(request, tasks, model, arguments, settings):
    folder = str(request.getfixturevalue(model))
    theirs = evaluate(HFLM(folder, device="cpu", **arguments), tasks, **settings)
    assert any(sample["resps"][0][0] for sample in theirs["samples"]["writing"])
    assert_same(evaluate(EngineLM(folder, device="cpu", **arguments), tasks, **settings), theirs)


def test_int8_is_near_float32(tiny):
    requests = [(text, " yes") for text in sentences(6)]
    exact, found = (
        ask(EngineLM(str(tiny), device="cpu", dtype=x).loglikelihood, *requests) for x in ("float32", "int8")
    )
    assert found != exact and [x for x, _ in found] == pytest.approx([x for x, _ in exact], abs=0.3)


def test_a_mask_is_hooks_on_hflm(tiny, tiny_engine, tasks):
    gains, peer = random_gains(tiny_engine.config), HFLM(str(tiny), device="cpu")
    ours = evaluate(EngineLM(tiny_engine, icl.Mask(gains)), tasks, TASKS[1:])
    with hooked(peer.model, gains):
        assert_same(ours, evaluate(peer, tasks, TASKS[1:]))
    assert responses(ours) != pytest.approx(responses(evaluate(peer, tasks, TASKS[1:])), abs=0.05)


def test_a_real_model_on_the_publishers_rows(smol_engine, smol_reference, publishers_files, tmp_path):
    def rows(path, count):
        with (publishers_files / path).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))[1 : count + 1]

    questions = rows("mmlu/test/global_facts_test.csv", 4)
    questions = [dict(zip(["question", *"ABCD", "answer"], row, strict=True)) for row in questions]
    write_task(tmp_path, "mmlu_facts", MMLU | {"num_fewshot": 1}, dev=questions[:1], test=questions[1:])
    stories = rows("rocstories/cloze_test_spring2016-test.csv", 2)
    stories = [
        {"story": " ".join(x[1:5]), "first": x[5], "second": x[6], "right": int(x[7]) - 1} for x in stories
    ]
    write_task(tmp_path, "stories", STORIES, test=stories)
    models = EngineLM(smol_engine), HFLM(smol_reference, tokenizer=smol_engine.tokenizer.source)
    assert_same(*(evaluate(model, tmp_path, ["mmlu_facts", "stories"]) for model in models))


@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_empty_contexts_spaces_and_merges_are_the_harnesss(mistral, add_bos_token):
    pairs = [("", "the film"), ("the film ", "was"), ("it is pos", "itive and good"), ("<s>the", " film")]
    ours, theirs = (
        kind(str(mistral), device="cpu", add_bos_token=add_bos_token) for kind in (EngineLM, HFLM)
    )
    found, expected = ([logprob for logprob, _ in ask(x.loglikelihood, *pairs)] for x in (ours, theirs))
    assert found == pytest.approx(expected, abs=NEAR)


def test_what_does_not_fit_is_told(tiny_engine):
    model = EngineLM(tiny_engine, max_length=4)
    with pytest.warns(match="1 of 2 requests do not fit 4 tokens"):
        ask(model.loglikelihood, ("the", " film"), ("the film was good and", " bad"))
    with pytest.raises(icl.Error, match=r"prompt 0: with its continuation"):
        ask(model.loglikelihood, ("the", " film was good and bad"))
    with pytest.raises(icl.Error, match="max_gen_toks is 4"):
        ask(model.generate_until, ("the", {"max_gen_toks": 4}))
    with pytest.raises(icl.Error, match="context is 2048"):
        EngineLM(tiny_engine, max_length=4096)


def test_repeats_are_sampled_anew_and_other_decodings_are_refused(tiny_engine):
    model, request = EngineLM(tiny_engine), ("the", {"temperature": 1.0, "max_gen_toks": 9})
    assert len(set(ask(model.generate_until, request, request, request))) == 3
    with pytest.raises(icl.Error, match="num_beams=4"):
        ask(model.generate_until, ("the", {"num_beams": 4}))


@pytest.mark.parametrize(
    "setting",
    [{"no_repeat_ngram_size": 1}, {"suppress_tokens": [7]}, {"num_beams": 3}, {"repetition_penalty": 1.3}],
    ids=str,
)
def test_a_generation_config_that_changes_hfs_text_is_refused_with_the_remedy(
    tiny, tiny_engine, tmp_path, setting
):
    edit_json(shutil.copytree(tiny, tmp_path / "m") / "generation_config.json", **setting)
    model, asked = EngineLM(tmp_path / "m", device="cpu"), {"max_gen_toks": 9, "until": []}
    with pytest.raises(icl.Error, match=f"generation config .* has {next(iter(setting))}=") as refusal:
        ask(model.generate_until, ("the", asked))
    remedy = simple_parse_args_string(str(refusal.value).rpartition("--gen_kwargs ")[2])
    expected = ask(HFLM(str(tmp_path / "m"), device="cpu").generate_until, ("the", asked | remedy))
    assert ask(model.generate_until, ("the", asked | remedy)) == expected
    assert expected == ask(EngineLM(tiny_engine).generate_until, ("the", asked))


def test_a_generation_configs_limit_and_top_k_are_followed(tiny, tmp_path):
    settings = {"do_sample": True, "top_k": 1, "max_new_tokens": 3}
    edit_json(shutil.copytree(tiny, tmp_path / "m") / "generation_config.json", **settings)
    request = ("the", {"temperature": 5.0, "max_gen_toks": 9, "until": []})
    ours, theirs = (
        ask(x(str(tmp_path / "m"), device="cpu").generate_until, request) for x in (EngineLM, HFLM)
    )
    assert ours == theirs


def test_the_harnesss_cache_serves_one_mask(tiny, tmp_path):
    def cached(mask):
        return CachingLM(EngineLM(tiny, mask, "cpu"), str(tmp_path / "cache.db"))

    first, again = cached(None), cached(None)
    assert ask(first.loglikelihood, ("the", " film")) == ask(again.loglikelihood, ("the", " film"))
    assert again.lm.engine.decoder.rows_computed == 0
    with pytest.raises(icl.Error, match="another model, mask"):
        cached(icl.Mask(random_gains(first.lm.engine.config)))


@pytest.fixture
def command(tasks, tmp_path, only_our_benchmarks):
    shared = ["--tasks", "texts", "--include_path", tasks, "--output_path", tmp_path / "out"]
    return lambda *flags: main(["eval", *map(str, [*flags, *shared])])


@pytest.mark.parametrize("form", ["the mask's model", "model_args", "model", "config"])
def test_the_command_with_a_mask(command, tiny, tiny_engine, tasks, tmp_path, capsys, form):
    mask = icl.Mask(
        random_gains(tiny_engine.config), model=str(tiny) if form == "the mask's model" else "other"
    )
    mask.save(tmp_path / "a,b=c.safetensors")
    (tmp_path / "config.yaml").write_text(json.dumps({"model_args": f"pretrained={tiny}", "device": "cpu"}))
    flags = {
        "model_args": ["run", "--model_args", f"pretrained={tiny},dtype=float32", "--batch_size", "8"],
        "model": ["--model", tiny, "--device", "cpu"],
        "config": ["--config", tmp_path / "config.yaml"],
    }
    assert command(*flags.get(form, []), "--mask", tmp_path / "a,b=c.safetensors") == 0
    assert "bits_per_byte" in capsys.readouterr().out
    (saved,) = (json.loads(path.read_text()) for path in (tmp_path / "out").rglob("results*.json"))
    expected = evaluate(EngineLM(tiny_engine, mask), tasks, ["texts"])["results"]["texts"]
    assert saved["results"]["texts"]["bits_per_byte,none"] == pytest.approx(
        expected["bits_per_byte,none"], rel=1e-4
    )


def test_the_command_with_a_backend(command, tiny, tmp_path):
    assert command("--model", tiny, "--device", "cpu", "--backend", "torch") == 0
    (saved,) = (json.loads(path.read_text()) for path in (tmp_path / "out").rglob("results*.json"))
    assert saved["config"]["model_backend"] == "torch"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model hf --mask m.safetensors", "--mask is for the engine"),
        ("--mask absent.safetensors", "absent.safetensors"),
        ("--model_args pretrained=a,peft=b", "no model argument peft"),
        ("--model a --model_args pretrained=b", "--model names a"),
        ("--tasks absent", "absent"),
    ],
)
def test_bad_arguments_are_named(command, capsys, flags, cause):
    assert command(*flags.split()) == 2
    assert cause in capsys.readouterr().err
