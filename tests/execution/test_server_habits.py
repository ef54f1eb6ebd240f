"""Servers that change their weights, cut prompts, fill in settings or refuse fields, and the secrets sent to them."""

import json
import random
from pathlib import Path

import pytest
from scripted import numbered_task
from servers import answer, failure, query
from speakers import skip_charts

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.execution.remote.earlier_responses import checked_key
from icl_engine.execution.remote.model import WITNESSES, RemoteModel
from icl_engine.execution.store import open_store

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("own_calibrations")]
TASK = numbered_task(("yes", "no"), train=40, test=6)
WORDY = icl.Task(
    "wordy",
    "labels",
    TASK.labels,
    tuple(icl.Example(x.text + " word" * 60, x.answers) for x in TASK.train),
    TASK.test,
    "Sort.",
)


@pytest.fixture
def compare(mock, tmp_path, monkeypatch):
    skip_charts(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def run(task=TASK, **options):
        mock.requests.clear()
        model = RemoteModel("m", mock.url, retries=0)
        return icl.compare(model, task, **{"shots": 1, "seeds": 0, "out": "run"} | options)

    return run


def as_an_earlier_release_stored_it():
    with open_store("run") as store, store.database as database:
        keys = [key for (key,) in database.execute("SELECT key FROM results")]
        database.executemany("DELETE FROM results WHERE key = ?", [(checked_key(key),) for key in keys])
        database.execute("DELETE FROM results WHERE value LIKE '[{%'")  # the witnesses


def with_logprobs(runner_up):
    def respond(request):
        status, body = answer("yes")
        likeliest = [{"token": "yes", "logprob": -0.01}, {"token": "no", "logprob": runner_up()}]
        if request.get("logprobs"):
            body["choices"][0]["logprobs"] = {"content": [{"token": "yes", "top_logprobs": likeliest}]}
        return status, body

    return respond


@pytest.mark.parametrize(
    ("old", "new", "options", "is_earlier"),
    [
        (lambda _: answer("yes"), lambda _: answer("no"), {}, False),
        (lambda _: answer("yes"), lambda _: answer("no"), {}, True),
        (lambda _: answer("yes"), lambda _: answer("no"), {"temperature": 1}, False),
        (with_logprobs(lambda: -5), with_logprobs(lambda: -7), {}, False),
    ],
    ids=["texts", "an earlier release's", "sampled", "logprobs alone"],
)
def test_other_weights_are_noticed_and_the_paid_responses_kept(mock, compare, old, new, options, is_earlier):
    mock.respond = old
    run = compare(**options)
    if is_earlier:
        as_an_earlier_release_stored_it()
    mock.respond = new
    with pytest.raises(icl.Error, match=r"no longer answers as it did.*new --out"):
        compare(**options)
    assert len(mock.requests) <= 3 * WITNESSES
    with pytest.raises(icl.Error, match="no longer answers as it did"):
        run.predict(["row 99."], model=RemoteModel("m", mock.url))
    mock.respond = old
    assert compare(**options).data == run.data and len(mock.requests) == WITNESSES


def test_a_noisy_server_is_not_taken_for_another(mock, compare):
    draws = random.Random(0)
    for name, respond in {
        "logprobs": with_logprobs(lambda: draws.gauss(-5, 0.3)),
        "texts": lambda _: answer(f"yes {draws.random()}"),
    }.items():
        mock.respond = respond
        run = compare(out=name)
        assert all(compare(out=name).data == run.data for _ in range(5))


def test_stored_responses_open_with_a_note_once_the_server_is_gone(mock, compare):
    run = compare()
    mock.respond = lambda _: failure(404, "the model is retired")
    again = compare()
    assert again.responses == run.responses and "stored ones" in again.notes[-1]
    with pytest.raises(icl.Error, match="retired"):
        compare(shots=2)


def test_an_earlier_releases_empty_response_that_took_tokens_is_asked_for_again(mock, compare):
    spent = {"usage": {"prompt_tokens": 7, "completion_tokens": 15}}
    mock.respond = lambda r: (200, answer("")[1] | spent) if "row 45." in query(r) else answer("yes")
    assert compare().responses[5]["response"] == ""
    as_an_earlier_release_stored_it()
    mock.respond = lambda _: answer("yes")
    assert compare().responses[5]["response"] == "yes"


def counting(cut):
    """A word is a token, and `cut` gives the count that is reported for the messages' own."""

    def respond(request):
        counts = [len(message["content"].split()) for message in request["messages"]]
        return 200, answer("yes")[1] | {"usage": {"prompt_tokens": cut(counts), "completion_tokens": 2}}

    return respond


def without_old_turns(counts):
    return sum(counts) if sum(counts) <= 600 else without_old_turns(counts[:1] + counts[2:])


CUTS = {
    "to the limit": lambda counts: min(sum(counts), 600),
    "to half of it": lambda counts: sum(counts) if sum(counts) <= 600 else 302,
    "by whole turns": without_old_turns,
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_server_that_cuts_prompts_stops_the_run_and_nothing_cut_is_stored(mock, compare, cut):
    mock.respond = counting(CUTS[cut])
    assert compare(WORDY, shots=8, placement="turns").results and len(mock.requests) == 12 + 1
    with pytest.raises(icl.Error, match=r"cuts long prompts.*16-shot.*context length"):
        compare(WORDY, shots=[8, 16], placement="turns")
    assert len(mock.requests) == WITNESSES + 2
    mock.respond = counting(sum)
    assert compare(WORDY, shots=[8, 16], placement="turns").results[-1]["prompt_tokens"] > 6 * 16 * 60


def test_an_earlier_releases_responses_to_cut_prompts_are_refused(mock, compare, monkeypatch):
    mock.respond = counting(CUTS["to the limit"])
    with monkeypatch.context() as patch:
        patch.setattr("icl_engine.execution.remote.prompt_cuts.TruncationCheck.check", lambda *_: None)
        compare(WORDY, shots=16)
    as_an_earlier_release_stored_it()
    for respond in (mock.respond, counting(sum)):
        mock.respond = respond
        with pytest.raises(icl.Error, match=r"had cut the prompt .* to 600 tokens"):
            compare(WORDY, shots=16)


@pytest.mark.parametrize("habit", ["cuts", "refuses"])
def test_a_text_too_long_for_the_server_is_left_empty(mock, compare, habit):
    cuts, refusal = counting(CUTS["to the limit"]), failure(400, "This model's maximum context length is 600")
    mock.respond = lambda r: refusal if habit == "refuses" and len(query(r)) > 2000 else cuts(r)
    with pytest.warns(UserWarning, match="text 1: it is too long for the server"):
        found = compare().predict(["a", "word " * 900, "b"], model=RemoteModel("m", mock.url))
    assert [each.label for each in found] == ["yes", None, "yes"]


MODELS_OWN = {"repetition_penalty": 1.05, "top_k": 20, "top_p": 0.8, "min_p": 0.05}


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_models_own_settings_are_switched_off(mock, temperature):
    RemoteModel("m", mock.url).generate(["a"], temperature=temperature)
    assert [mock.requests[0][name] for name in MODELS_OWN] == [1, -1, 1, 0]
    RemoteModel("m", mock.url, extra_body={"top_k": 5, "min_p": None}).generate(["a"])
    assert mock.requests[1]["top_k"] == 5 and "min_p" not in mock.requests[1]


@pytest.mark.parametrize(
    ("refuses", "names_it", "kept"),
    [
        (lambda r: r.keys() & {"repeat_penalty", "logprobs"}, True, {"repetition_penalty": 1, "top_k": -1}),
        (lambda r: {"top_k"} if r.get("top_k") == -1 else (), True, {"repetition_penalty": 1, "top_k": 0}),
        (
            lambda r: r.keys() & {"min_p", "top_k", "repetition_penalty"},
            False,
            {"top_p": 1, "temperature": 0},
        ),
        (lambda r: {"temperature", "top_p"} if "top_p" in r else (), True, {"temperature": 0, "top_k": -1}),
    ],
)
def test_a_field_that_is_refused_is_left_out_and_the_others_stay(mock, refuses, names_it, kept):
    def respond(request):
        refused = sorted(refuses(request))
        return (
            failure(400, f"unsupported: {refused if names_it else 'a field'}") if refused else answer("yes")
        )

    mock.respond, model = respond, RemoteModel("m", mock.url, concurrency=1)
    assert [reply.text for reply in model.generate(["a", "b"])] == ["yes", "yes"]
    (second,) = (request for request in mock.requests if query(request) == "b")
    assert kept.items() <= second.items()


def test_a_refusal_that_quotes_the_whole_request_costs_no_later_field(mock):
    mock.respond = lambda r: failure(400, f"bad request: {r}") if "min_p" in r else answer("yes")
    RemoteModel("m", mock.url).generate(["a"])
    assert {"temperature": 0, "repetition_penalty": 1, "top_k": -1}.items() <= mock.requests[-1].items()


SECRETS = {"api_key": "sk-first-secret", "metadata": {"x": ["second-secret"]}}


def test_credentials_in_further_fields_reach_the_server_and_no_file(mock, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fields = SECRETS | {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    model = {"model": "m", "api_base": mock.url, "extra_body": fields}
    options = {"settings": ["di"], "test": 2}
    Path("study.yaml").write_text(json.dumps({"tasks": ["sample"], "models": [model], "decompose": options}))
    mock.respond = lambda _: answer("positive")
    assert main(["run", "study.yaml", "--out", "study", "--json"]) == 0
    assert fields.items() <= mock.requests[0].items()
    (run,) = Path("study/runs").iterdir()
    assert (
        icl.load_run(run).config["model_identity"]["extra_body"].items()
        >= {"reasoning_effort": "low"}.items()
    )

    Path("new.csv").write_text("text\na\n")
    predict = ["predict", str(run), "new.csv", "--input", "text", "--api-base", mock.url]
    assert main(predict) == 2 and main([*predict, "--extra-body", json.dumps(fields)]) == 0
    mock.respond = lambda request: failure(401, f"bad {request}")
    assert main([*predict, "--extra-body", json.dumps(fields)]) == 2
    shown = "".join(capsys.readouterr())
    saved = b"".join(path.read_bytes() for path in Path("study").rglob("*") if path.is_file())
    assert "give that again" in shown and "-secret" not in shown and b"-secret" not in saved
