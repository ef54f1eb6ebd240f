import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from dataclasses import replace

import llama_cpp
import pytest
import torch
from checkpoints import SMOL, load_reference, make_checkpoint, make_tokenizer
from oracle import reference_logprobs
from scripted import numbered_task
from servers import answer, failure, query
from speakers import skip_charts

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ArgumentError, MaskError, ModelError, PromptError, RemoteError
from icl_engine.execution.remote import in_flight
from icl_engine.execution.remote.echoes import Echo, continuation_logprob
from icl_engine.execution.remote.model import WITNESSES, RemoteModel
from icl_engine.execution.remote.replies import Reply
from icl_engine.report import page
from icl_engine.report.page import write_report
from icl_engine.runtime.sampling import Decoding

KEY = "sk-test-0123456789"
LATER = "Fri, 01 Jan 2100 00:00:00 GMT"
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
ODD_USAGE = {"prompt_tokens": "10", "completion_tokens": "many"}
PATIENCE = 60  # seconds; reached only if a test is failing anyway


@pytest.fixture(scope="module")
def gains():
    return 1 + torch.rand(30, 1536, generator=torch.Generator().manual_seed(0)).sub(0.5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory, gains):
    """SmolLM2 with a mask folded in, behind a real server."""
    if not llama_cpp.find_server():
        pytest.skip("llama-server is not on PATH, and LLAMA_SERVER does not name it")
    path = llama_cpp.write_gguf(SMOL, tmp_path_factory.mktemp("gguf") / "smol.gguf", gains)
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with llama_cpp.serve(path, "--ctx-size", "2048", "--parallel", "4", "--threads", "1", *exact) as url:
        yield url
    path.unlink()


TEXTS = ["The capital of France is", "In 1969, 3 astronauts", "Café au lait is made of", "What is 12 + 30?"]


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_real_server_answers_as_the_engine_does(llama, smol_engine, gains, api):
    prompts = [[{"role": "user", "content": text}] for text in TEXTS] if api == "chat" else TEXTS
    replies = RemoteModel("smol", llama, api).generate(prompts, 10)
    masked = smol_engine.generate(prompts, 10, icl.Mask(gains))
    assert [(r.text, r.finish_reason) for r in replies] == [(c.text, c.finish_reason) for c in masked]
    assert [r.text for r in replies] != [c.text for c in smol_engine.generate(prompts, 10)]
    assert [r.prompt_tokens for r in replies] == [len(tokens) for tokens in smol_engine.tokenise(prompts)]
    assert all(0 < r.completion_tokens <= 10 for r in replies)


def test_a_real_server_takes_the_neutral_values_and_is_known_by_its_logprobs(llama, tmp_path, monkeypatch):
    skip_charts(monkeypatch)
    options = {"settings": "zero-shot", "test": 3, "max_new_tokens": 3, "out": tmp_path}
    model = RemoteModel("smol", llama)
    run = icl.compare(model, "sample", **options)
    assert {"repeat_penalty", "min_p", "top_k"} <= {field.name for field in model._accepted}
    assert [len(witness.logprobs) >= 5 for witness in run.recipe.witnesses] == [True] * WITNESSES
    assert icl.compare(model, "sample", **options).data == run.data


def test_a_real_server_takes_the_sampling_settings(llama):
    model = RemoteModel("smol", llama, "completions", concurrency=1)

    def text(**settings):
        return model.generate(["Once upon a time"], 6, **settings)[0].text

    assert text(temperature=3, seed=1) == text(temperature=3, seed=1) != text(temperature=3, seed=2)
    assert text(temperature=3, top_k=1) == text()


def test_a_real_servers_refusal_is_quoted(llama):
    with pytest.raises(RemoteError, match="context"):
        RemoteModel("smol", llama).generate(["word " * 3000])


def test_the_gguf_writer_refuses_another_tokenizer(tiny, tmp_path):
    with pytest.raises(ModelError, match="tokenise"):
        llama_cpp.write_gguf(tiny, tmp_path / "tiny.gguf")


def test_importing_needs_neither_torch_nor_the_client():
    code = "import sys, icl_engine.execution.remote.model; print({'torch', 'openai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("status", [429, 500])
def test_passing_failures_are_retried(mock, status):
    mock.respond = lambda _: failure(status) if len(mock.requests) < 3 else answer("yes")
    assert RemoteModel("m", mock.url, retries=2).generate(["a"]) == [Reply("yes", "stop", 7, 2)]
    mock.requests.clear()
    with pytest.raises(RemoteError, match=f"{status}.*it broke"):
        RemoteModel("m", mock.url, retries=1).generate(["a"])
    assert len(mock.requests) == 2


def test_a_time_out_is_retried_and_then_named(mock):
    arrived = threading.Semaphore(0)

    def hang(_):
        arrived.release()
        mock.released.wait(PATIENCE)

    mock.respond = hang
    with pytest.raises(RemoteError, match="timed out"):
        RemoteModel("m", mock.url, retries=1, timeout=0.2).generate(["a"])
    assert arrived.acquire(timeout=PATIENCE) and arrived.acquire(timeout=PATIENCE)


@pytest.mark.parametrize(
    ("api", "response", "expected"),
    [
        ("chat", answer(None), Reply(None, "null_content", 7, 2)),
        ("completions", answer(None), Reply(None, "null_content", 7, 2)),
        ("chat", answer(None, refusal="I cannot"), Reply(None, "refusal", 7, 2)),
        ("chat", answer("posi", "content_filter"), Reply(None, "content_filter", 7, 2)),
        ("completions", answer("", "content_filter"), Reply(None, "content_filter", 7, 2)),
        ("chat", failure(400, code="content_filter"), Reply(None, "content_filter", 0, 0)),
        ("chat", answer("", "length"), Reply(None, "length", 7, 2)),
        ("chat", answer("", reasoning_content="hm"), Reply(None, "null_content", 7, 2)),
        ("chat", answer("\n\n", reasoning="hm"), Reply(None, "null_content", 7, 2)),
        ("chat", answer([THOUGHT, {"type": "text", "text": ""}]), Reply(None, "null_content", 7, 2)),
        ("chat", answer("a", reasoning_content="hm"), Reply("a", "stop", 7, 2)),
        ("chat", answer(""), Reply("", "stop", 7, 2)),  # the model's own choice, as in the engine
        ("chat", (200, {"choices": [{"message": {"content": "a"}}]}), Reply("a", "stop", 0, 0)),
        ("chat", answer([THOUGHT, {"type": "text", "text": "a"}, "b"]), Reply("ab", "stop", 7, 2)),
        ("chat", answer([THOUGHT], "length"), Reply(None, "length", 7, 2)),
        ("chat", answer([{"type": "refusal", "refusal": "I cannot"}]), Reply(None, "refusal", 7, 2)),
        ("chat", (200, answer("a")[1] | {"usage": ODD_USAGE}), Reply("a", "stop", 10, 0)),
    ],
)
def test_no_answer_is_told_from_an_answer(mock, api, response, expected):
    mock.respond = lambda _: response
    assert RemoteModel("m", mock.url, api).generate(["a"]) == [expected]


@pytest.mark.parametrize("response", [failure(200), (200, "it broke"), answer("it broke", "error")])
def test_a_failure_with_status_200_is_no_answer(mock, response):
    mock.respond = lambda _: response
    with pytest.raises(RemoteError, match="it broke"):
        RemoteModel("m", mock.url).generate(["a"])


def test_the_newer_name_of_the_limit_is_used_where_the_older_is_refused(mock):
    refusal = failure(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens'.")
    mock.respond = lambda r: refusal if "max_tokens" in r else answer("yes")
    assert len(RemoteModel("m", mock.url, concurrency=1).generate(["a", "b"], 9)) == 2
    assert [r.get("max_completion_tokens") for r in mock.requests] == [None, 9, 9]


def as_a_reasoning_model(request):
    if "max_tokens" in request:
        return failure(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens'.")
    if request.get("temperature", 1) != 1:
        return failure(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    return answer("yes")


def test_a_refused_temperature_of_0_is_left_out_and_no_other(mock):
    mock.respond, model = as_a_reasoning_model, RemoteModel("m", mock.url, concurrency=1)
    with pytest.warns(UserWarning, match="not greedy"):
        assert [reply.text for reply in model.generate(["a", "b"])] == ["yes", "yes"]
    assert len(mock.requests) == 2 + 2
    with pytest.raises(RemoteError, match="temperature"):
        model.generate(["a"], temperature=0.5)


def test_a_refusal_that_only_quotes_the_temperature_changes_nothing(mock):
    mock.respond, model = lambda _: failure(400, "too long: {'temperature': 0}"), RemoteModel("m", mock.url)
    with pytest.raises(RemoteError, match="too long"):
        model.generate(["a"])
    assert not model.refuses_greedy


@pytest.mark.parametrize(("delay", "said"), [("3600", "3600 seconds"), (LATER, f"until {LATER}")])
def test_a_long_wait_is_named(mock, delay, said):
    mock.respond, mock.delay = lambda _: failure(429), ("Retry-After", delay)
    with pytest.raises(RemoteError, match=f"asks to wait {said}"):
        RemoteModel("m", mock.url, retries=0).generate(["a"])


def test_what_is_sent(mock):
    model = RemoteModel("m", mock.url, concurrency=1)
    model.generate(["a"], mask=[None])
    model.generate(["a", "b", "a"], temperature=0.5, top_k=3, top_p=0.9)
    greedy, first, other, again = mock.requests
    assert greedy["messages"] == [{"role": "user", "content": "a"}]
    assert (greedy["temperature"], greedy["max_tokens"]) == (0, 20) and greedy["top_k"] == -1
    assert (first["temperature"], first["top_k"], first["top_p"]) == (0.5, 3, 0.9)
    assert first["seed"] == again["seed"] != other["seed"]


def test_concurrency_is_reached_and_not_passed(mock):
    together, answered, ahead = threading.Barrier(3), [], []

    def respond(request):
        ahead.append(len(mock.requests) - len(answered))
        together.wait(PATIENCE)
        answered.append(request)
        return answer(query(request))

    mock.respond = respond
    prompts = list("abcdefghi")
    assert [r.text for r in RemoteModel("m", mock.url, concurrency=3).generate(prompts)] == prompts
    assert max(ahead) == 3


@pytest.mark.parametrize("raised", [RemoteError, KeyboardInterrupt])
def test_replies_in_flight_come_before_the_exception(mock, monkeypatch, raised):
    def respond(request):
        if query(request) == "a" and raised is RemoteError:
            return failure(500)
        mock.released.wait(PATIENCE)
        return answer(query(request))

    def wait(*args, real=in_flight.wait, **kwargs):
        """The slow requests end only once the stream has met the failure."""
        if raised is KeyboardInterrupt and not mock.released.is_set():
            mock.released.set()
            os.kill(os.getpid(), signal.SIGINT)
        found = real(*args, **kwargs)
        mock.released.set()
        return found

    mock.respond, replies = respond, {}
    monkeypatch.setattr(in_flight, "wait", wait)
    monkeypatch.setattr(in_flight, "GRACE_SECONDS", PATIENCE)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised):
        replies.update(
            RemoteModel("m", mock.url, concurrency=3, retries=0).stream(list("abcdef"), Decoding())
        )
    signal.signal(signal.SIGINT, previous)
    assert sorted(r.text for r in replies.values()) == list("bc" if raised is RemoteError else "abc")
    assert len(mock.requests) == 3


def test_the_key_comes_from_the_named_variable_alone(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    RemoteModel("m", mock.url).generate(["a"])
    RemoteModel("m", mock.url, api_key_env="UNSET_KEY").generate(["a"])
    assert mock.requests[0]["auth"] == f"Bearer {KEY}" and KEY not in mock.requests[1]["auth"]


def test_secrets_reach_the_server_and_nothing_else(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    mock.respond = lambda _: failure(401, f"bad {KEY} for alice:p@ssword with token=hush-hush")
    model = RemoteModel("m", mock.url.replace("//", "//alice:p%40ssword@") + "/?token=hush-hush")
    with pytest.raises(RemoteError, match=r"401.*OPENAI_API_KEY") as caught:
        model.generate(["a"])
    assert mock.requests[0]["path"] == "/v1/chat/completions?token=hush-hush"
    assert mock.requests[0]["auth"].startswith("Basic ")
    shown = json.dumps(model.identity) + repr(model) + "".join(traceback.format_exception(caught.value))
    assert not [secret for secret in (KEY, "alice", "ssword", "hush") if secret in shown]


def test_identity_holds_what_decides_the_responses(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", mock.url + "/")
    identity = RemoteModel("m", concurrency=2).identity
    assert identity == RemoteModel("m", mock.url).identity
    others = RemoteModel("n"), RemoteModel("m", mock.url + "2"), RemoteModel("m", api="completions")
    assert identity not in [other.identity for other in others]


def test_bad_input_sends_nothing(mock):
    chat, completions = RemoteModel("m", mock.url), RemoteModel("m", mock.url, "completions")
    with pytest.raises(MaskError, match="remote"):
        chat.generate(["a"], mask=icl.Mask(torch.ones(2, 2)))
    with pytest.raises(PromptError, match="prompt 1: the completions API takes no chat"):
        completions.generate(["a", [{"role": "user", "content": "b"}]])
    for prompts in ("a", ["a", [1, 2]], ["a", ""], ["a", None]):
        with pytest.raises(PromptError):
            chat.generate(prompts)
    assert chat.generate([]) == mock.requests == []


@pytest.mark.parametrize(
    "given",
    [
        {"api": "responses"},
        {"concurrency": 0},
        {"retries": -1},
        {"timeout": 0},
        {"extra_body": "low"},
        {"extra_body": {"stop": {1}}},
        {"extra_body": {"max_tokens": 5}},
        {"api_base": ""},
        {"api_base": "alice:secret@127.0.0.1/v1"},
        {"api_base": "http://alice:secret"},
    ],
)
def test_bad_settings_are_named(given):
    with pytest.raises(ArgumentError, match=next(iter(given))) as caught:
        RemoteModel("m", **given)
    assert "secret" not in str(caught.value)


def test_openai_with_no_key_is_refused_before_a_client_is_made(monkeypatch):
    monkeypatch.setattr("openai.OpenAI", None)
    with pytest.raises(RemoteError, match="set OPENAI_API_KEY"):
        RemoteModel("m").generate(["a"])


def responses_in(folder):
    return [json.loads(line) for line in (folder / "run" / "responses.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("api", "placement"), [("chat", "system"), ("completions", "plain")])
def test_the_experiment_on_a_real_server(
    llama, smol_engine, gains, decompose, tmp_path, monkeypatch, api, placement
):
    data, _ = decompose(llama, "--api", api, "--max-new-tokens", 3, "--test", 2)
    monkeypatch.setattr(smol_engine, "gains_of", lambda _: gains)  # the server's weights have them folded in
    local = icl.compare(
        smol_engine, tmp_path / "films.yaml", shots=1, seeds=0, test=2, max_new_tokens=3, placement=placement
    )
    assert responses_in(tmp_path) == local.responses and data["backend"] == "remote"
    assert data["usage"]["prompt_tokens"] == local.usage["prompt_tokens"]
    assert decompose(llama, "--api", api, "--max-new-tokens", 3, "--test", 2)[0] == data


def test_a_failed_run_keeps_its_responses_and_a_repeat_asks_for_the_rest(mock, decompose):
    mock.respond = lambda _: answer("yes") if len(mock.requests) <= 5 else failure(402, "no credit")
    data, err = decompose(mock.url, "--concurrency", 1)
    assert data is None and "no credit" in err
    paid, mock.requests, mock.respond = mock.requests[:5], [], lambda _: answer("yes")
    data, _ = decompose(mock.url)
    assert len(mock.requests) == WITNESSES + 3 and all(
        request in paid for request in mock.requests[:WITNESSES]
    )
    assert not {str(x["messages"]) for x in paid} & {str(x["messages"]) for x in mock.requests[WITNESSES:]}
    assert data["usage"] == {"prompt_tokens": 8 * 7, "completion_tokens": 8 * 2}
    assert decompose(mock.url)[0] == data and len(mock.requests) == 2 * WITNESSES + 3
    for flags in [("--model", "other"), ("--temperature", 1), ("--max-new-tokens", 3)]:
        mock.requests.clear()
        decompose(mock.url, *flags)
        assert len(mock.requests) == 8 + WITNESSES * ("--model" not in flags)


def test_null_content_is_left_out_and_asked_again(mock, decompose, tmp_path):
    last = icl.load_task(tmp_path / "films.yaml").test[-1].text
    mock.respond = lambda r: answer(None if last in query(r) and "Label: " in str(r) else "yes")
    data, _ = decompose(mock.url)
    rows = [(row["n"], row["missing"], row["accuracy"], row["gain"]) for row in data["results"]]
    assert rows == [(4, 0, 3 / 4, 0), (3, 1, 2 / 3, 0)] and "not counted as wrong" in data["notes"][0]
    record = responses_in(tmp_path)[-1]
    assert (record["response"], record["score"], record["finish_reason"]) == (None, None, "null_content")
    mock.respond = lambda _: answer("yes")
    assert decompose(mock.url)[0]["results"][1]["n"] == 4 and len(mock.requests) == 8 + WITNESSES + 1


def test_a_refused_row_is_named_and_the_others_are_kept(mock, decompose, tmp_path):
    text = icl.load_task(tmp_path / "films.yaml").test[2].text
    mock.respond = lambda r: failure(400, "too\nlong") if text in query(r) else answer("yes")
    data, err = decompose(mock.url, "--concurrency", 1)
    assert data is None and f"test example 2 ({text!r}), zero-shot: BadRequestError" in err.splitlines()[-1]
    mock.respond = lambda _: answer("yes")
    assert (
        decompose(mock.url)[0] and len(mock.requests) == 3 + 2 + 6
    )  # the two that were answered are asked again


def test_that_a_model_sampled_is_said_by_every_run_that_uses_its_responses(mock, decompose):
    mock.respond = as_a_reasoning_model
    (data, err), asked = decompose(mock.url), len(mock.requests)
    assert "not greedy" in data["notes"][0] and "not greedy" in err
    assert decompose(mock.url)[0] == data and len(mock.requests) <= asked + 3 * WITNESSES  # with refusals


def test_further_fields_are_sent_and_keep_responses_apart(mock, decompose):
    decompose(mock.url)
    data, _ = decompose(mock.url, "--extra-body", '{"reasoning_effort": "low", "temperature": null}')
    assert [("temperature" in r, r.get("reasoning_effort")) for r in mock.requests] == [(True, None)] * 8 + [
        (False, "low")
    ] * 8
    assert data["config"]["model_identity"]["extra_body"]["reasoning_effort"] == "low"


def test_a_study_takes_further_fields(mock, decompose, tmp_path):
    fields = "{store: false, n: 1, a: {b: [0.5, null]}, temperature: null}"
    model = f"{{model: m, api_base: '{mock.url}', extra_body: {fields}}}"
    (tmp_path / "study.yaml").write_text(f"tasks: films.yaml\nmodels: [{model}]\ndecompose: {{settings: di}}")
    assert main(["run", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "study")]) == 0
    request = mock.requests[0]
    assert (request["store"], request["n"], request["a"]) == (False, 1, {"b": [0.5, None]})
    assert "temperature" not in request


def test_one_ctrl_c_stops_a_run_whose_server_hangs(mock, tmp_path):
    hanging = threading.Event()

    def respond(_):
        if len(mock.requests) <= 2:
            return answer("yes")
        hanging.set()
        mock.released.wait(2 * PATIENCE)

    mock.respond = respond
    arguments = [
        "decompose",
        "--model",
        "m",
        "--api-base",
        mock.url,
        "--out",
        str(tmp_path),
        "--concurrency",
        "1",
    ]
    arguments += ["--settings", "zero-shot", "--test", "4"]
    with subprocess.Popen(
        [sys.executable, "-m", "icl_engine", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert hanging.wait(PATIENCE)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    mock.respond = lambda _: answer("yes")
    assert main(arguments) == 0 and len(mock.requests) == 3 + 2 + 2


def test_a_run_with_no_text_at_all_has_no_accuracy(mock, decompose):
    mock.respond = lambda _: answer(None)
    assert [row["accuracy"] for row in decompose(mock.url)[0]["results"]] == [None, None]


def test_no_secret_is_saved_or_shown(mock, decompose, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setattr(page, "write_report", write_report)  # the real one
    shown = str(decompose(mock.url + "?token=hush-hush", "--api-key-env", "MY_KEY"))
    assert mock.requests[0]["auth"] == f"Bearer {KEY}"
    saved = [path.read_bytes() for path in (tmp_path / "run").iterdir()]
    assert len(saved) >= 4
    assert not [text for text in (*saved, shown.encode()) if KEY.encode() in text or b"hush" in text]


def test_what_a_remote_model_cannot_do(mock, decompose, tmp_path):
    with pytest.raises(ArgumentError, match=r"mask needs.*remote"):
        icl.amplify(RemoteModel("m", mock.url), out=tmp_path / "run")
    assert "placement plain" in decompose(mock.url, "--api", "completions", "--placement", "system")[1]
    assert not mock.requests


def echoing(model, tokenizer, part="\ufffd"):
    """As vLLM answers `echo` with no new token. It shows a token that is a part of a character as `part`."""

    def respond(request):
        if not request.get("echo"):
            return answer(" yes")
        assert (request["max_tokens"], request["logprobs"]) == (0, 1)
        ids = tokenizer.encode(request["prompt"])
        logprobs = [None, *reference_logprobs(model, ids[:1], ids[1:])[0].tolist()]
        echo = {
            "tokens": [tokenizer.decode(token).replace("\ufffd", part) for token in ids],
            "token_logprobs": logprobs,
        }
        return 200, {"choices": [{"text": request["prompt"], "logprobs": echo, "finish_reason": "length"}]}

    return respond


@pytest.mark.parametrize(
    ("added", "labels", "part"),
    [
        ([], ("it is good", "it is"), ""),
        (["\n\n"], ("it is good", "it is"), ""),
        ([], ("好", "差"), ""),
        ([], ("好", "差"), "\ufffd"),
        ([], ("é", "ü"), "\ufffd"),  # each has two spellings
    ],
)
def test_a_server_that_echoes_is_read_as_the_engine_is(mock, tmp_path, monkeypatch, added, labels, part):
    skip_charts(monkeypatch)
    (tokenizer := make_tokenizer()).add_tokens(added)
    folder = make_checkpoint(tmp_path / "model", tokenizer=tokenizer)
    mock.respond = echoing(load_reference(folder), tokenizer, part)
    task = numbered_task(labels, train=2, test=1)
    options = {"reading": ["free", "ranked", "calibrated"], "shots": 1, "seeds": 0, "placement": "plain"}
    model = RemoteModel("m", mock.url, "completions", concurrency=2)
    remote, local = (
        icl.compare(model, task, out=tmp_path / "run", **options),
        icl.compare(folder, task, **options),
    )
    for found, expected in zip(remote.responses, local.responses, strict=True):
        for reading in ("ranked", "calibrated"):
            assert found[reading]["probabilities"] == pytest.approx(
                expected[reading]["probabilities"], rel=1e-3
            )
    echoed = sum(len(tokenizer.encode(each["prompt"])) for each in mock.requests if each.get("echo"))
    assert remote.usage["prompt_tokens"] == echoed + 2 * 7
    mock.requests.clear()
    assert icl.compare(model, task, out=tmp_path / "run", **options).data == remote.data
    assert len(mock.requests) == WITNESSES


@pytest.mark.parametrize(("part", "ending"), [("", "."), ("", " 好"), ("\ufffd", " é")])
def test_a_server_that_echoes_has_the_engines_controls(mock, tiny, tiny_reference, monkeypatch, part, ending):
    skip_charts(monkeypatch)
    mock.respond = echoing(tiny_reference, make_tokenizer(), part)
    task = numbered_task(("class 1", "class 2"), train=2, test=2)
    task = replace(task, test=[replace(x, text=f"é{x.text}{ending}") for x in task.test])
    options = {"reading": ["ranked", "contextual", "channel"], "shots": 1, "seeds": 0, "placement": "plain"}
    model = RemoteModel("m", mock.url, "completions", concurrency=2)
    remote, local = icl.compare(model, task, **options), icl.compare(tiny, task, **options)
    for found, expected in zip(remote.responses, local.responses, strict=True):
        for reading in options["reading"]:
            assert found[reading]["probabilities"] == pytest.approx(
                expected[reading]["probabilities"], rel=1e-3
            )
    assert remote.usage["prompt_tokens"] == sum(
        len(make_tokenizer().encode(x["prompt"])) for x in mock.requests
    )
    (predicted,) = remote.predict([task.test[0].text], "zero-shot, channel", confidence=False, model=model)
    assert predicted.label == remote.responses[0]["channel"]["label"]


def test_a_continuation_that_merges_with_its_prompts_last_token():
    alone, continued = (
        Echo(3, ["a", ":"], [-1.0, -2.0]),
        Echo(1, ["x", "y", "a", ':"', "b"], [-9, -9, -1, -3, -4]),
    )
    assert continuation_logprob(alone, continued) == -5


def with_logprobs_of_its_own(request):
    echo = {"tokens": ["a", "\n"], "token_logprobs": [-1.0, -1.0]}
    return 200, {"choices": [{"text": request["prompt"], "logprobs": echo | {"token_logprobs": [-1.0]}}]}


@pytest.mark.parametrize(
    "respond",
    [
        lambda _: answer("yes"),
        lambda request: answer(query(request)),
        with_logprobs_of_its_own,
        lambda _: failure(400),
    ],
)
def test_a_server_that_cannot_echo_is_refused_after_one_request(mock, decompose, respond):
    mock.respond = respond
    data, said = decompose(mock.url, "--api", "completions", "--reading", "free,ranked")
    assert data is None and "echoes the log-probabilities" in said and len(mock.requests) == 1


def test_a_real_server_with_no_echo_and_the_chat_api_are_refused(llama, mock, decompose):
    assert "as vLLM does" in decompose(llama, "--api", "completions", "--reading", "ranked")[1]
    for reading in ("free,ranked", "channel", "contextual"):
        assert "try --api completions" in decompose(mock.url, "--reading", reading)[1] and not mock.requests
