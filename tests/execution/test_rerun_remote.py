"""`icl-engine rerun` on a remote model, whose address and key must come from the caller."""

import json
from pathlib import Path

import pytest
from servers import answer

from icl_engine.cli.main import main

EXTRA = '{"reasoning_effort": "low", "token": "secret-in-the-body"}'


@pytest.fixture
def rerun(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: (main(["rerun", "run", *flags]), *capsys.readouterr())


def test_the_server_is_asked_only_when_the_caller_names_it(mock, decompose, rerun, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "secret-key")
    monkeypatch.setenv("OPENAI_BASE_URL", mock.url)
    url = f"{mock.url}?key=secret-in-the-url"
    decompose(url, "--api-key-env", "OWN_KEY", "--extra-body", EXTRA)
    first = list(mock.requests)
    mock.requests.clear()
    status, _, err = rerun("--out", "again")
    assert status == 2 and all(x in err for x in (mock.url, "--api-base", "--extra-body"))
    assert rerun("--api-base", url, "--extra-body", EXTRA, "--dry-run")[0] == 0 and not mock.requests

    status, out, err = rerun(
        "--api-base", url, "--extra-body", EXTRA, "--api-key-env", "OWN_KEY", "--out", "again"
    )
    assert status == 0 and "No recorded input differs" in out and "all 8 responses are identical" in out
    assert sorted(json.dumps(x["messages"]) for x in mock.requests) == sorted(
        json.dumps(x["messages"]) for x in first
    )
    assert {(x["auth"], x["token"]) for x in mock.requests} == {("Bearer secret-key", "secret-in-the-body")}
    saved = [path.read_bytes() for folder in ("run", "again") for path in Path(folder).iterdir()]
    assert not any(b"secret-" in each for each in [*saved, out.encode(), err.encode()])

    mock.respond = lambda _: answer("yes")
    status, out, _ = rerun("--api-base", f"{mock.url}/new", "--extra-body", "{}", "--out", "other")
    assert status == 1 and "8 of 8 responses have changed" in out
    assert (
        f"The api_base of m was {mock.url}, and is {mock.url}/new" in out and "The extra_body of m was" in out
    )


def test_other_rows_than_the_runs_are_sent_only_if_the_caller_names_their_file(mock, decompose, rerun):
    decompose(mock.url)
    mock.requests.clear()
    Path("test.csv").write_text("text,label\na private note,yes\n")
    status, _, err = rerun("--api-base", mock.url, "--out", "again")
    assert status == 2 and "films.yaml" in err and "--task" in err and not mock.requests
    assert rerun("--api-base", mock.url, "--out", "again", "--task", "films.yaml")[0] == 1 and mock.requests


def test_each_server_of_a_study_gets_only_its_own_key(mock, decompose, rerun, monkeypatch):
    monkeypatch.setenv("A_KEY", "for-a")
    models = [{"model": x, "api_base": f"{mock.url}/{x}", "api_key_env": "A_KEY"} for x in "ab"]
    study = {"tasks": "films.yaml", "models": models, "decompose": {"settings": "zero-shot"}}
    Path("study.yaml").write_text(json.dumps(study))
    assert main(["run", "study.yaml", "--out", "run"]) == 0
    mock.requests.clear()
    servers = [f"--api-base={x}={mock.url}/{x}" for x in "ab"]
    assert "--api-base b=..." in rerun("--out", "again", servers[0])[2]
    assert (
        "NAME=VALUE" in rerun("--out", "again", *servers, "--api-key-env", "A_KEY")[2] and not mock.requests
    )
    assert rerun("--out", "again", *servers, "--api-key-env", "a=A_KEY")[0] == 0
    sent = {(x["path"], x["auth"]) for x in mock.requests}
    assert sent == {("/v1/a/chat/completions", "Bearer for-a"), ("/v1/b/chat/completions", "Bearer no-key")}
