import json
import threading
from http.server import ThreadingHTTPServer

import pytest
from servers import Handler, answer, query
from speakers import skip_charts, write_task

from icl_engine.cli.main import main


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def mock():
    """A server for what a real one cannot be made to do. `respond` gives a status and a body, or hangs up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        server.delay = ("Retry-After-Ms", "1")
        server.respond, server.released = lambda request: answer(query(request)), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def decompose(tmp_path, capsys, monkeypatch):
    """The command, on 2 conditions of 4 rows. Gives its results or None, and stderr."""
    task = write_task(tmp_path, test=4)
    skip_charts(monkeypatch)

    def run(url, *flags):
        given = [
            task,
            "--model",
            "m",
            "--api-base",
            url,
            "--shots",
            1,
            "--seeds",
            0,
            "--out",
            tmp_path / "run",
        ]
        status = main(["decompose", *map(str, [*given, "--json", *flags])])
        out, err = capsys.readouterr()
        assert status == (0 if out else 2)
        return json.loads(out or "null"), err

    return run
