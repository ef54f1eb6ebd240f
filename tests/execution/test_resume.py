"""Real processes, killed and started again."""

from signal import SIGINT, SIGKILL

import pytest
from processes import FORKS, command, outputs, pause_in_a_job, run_command, started, stop_at, write_table
from speakers import chat, make_speaker, sentences

import icl_engine as icl
from icl_engine.methods.search import trials

STUDY = """
tasks: [{task: reviews.csv, input: text, answer: label}, {task: notes.csv, input: text, answer: label}]
models: model
amplify: {methods: [lape, cgvst], train: 4, test: 8, shots: 2, ps: 0.3, alphas: [1.2, 2]}
decompose: {seeds: [0, 1], test: 8}
"""
TABLE = "{0}/reviews.csv --input text --answer label --model {0}/model --shots 2"
# Each command, and the jobs that it is stopped in, one after another. A count is of that process's jobs.
COMMANDS = {
    "scoring and search": (
        f"amplify {TABLE} --method final-word --train 50 --test 70 --ps 0.1,0.4 --alphas 1.2,2",
        [("variance_shard", 2), ("run_trials", 2), ("complete", 2), ("fsync", 2)],
    ),
    "tuning": (f"amplify {TABLE} --train 10 --test 8", [("tune_steps", 3)]),
    "sampling": (f"decompose {TABLE} --temperature 1 --seeds 0,1,2 --test 10", [("complete", 2)]),
    "study": ("run {0}/study.yaml", [("activity_shard", 2), ("complete", 4), ("fsync", 5)]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    make_speaker(folder / "model")
    write_table(folder / "reviews.csv", 140)
    write_table(folder / "notes.csv", 20, seed=1)
    (folder / "study.yaml").write_text(STUDY)
    return folder


def without_plans(jobs):
    """Each process makes its own."""
    return [job for job in jobs if not job.startswith("plan_groups:")]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_command_goes_on_to_the_same_results(folder, tmp_path, name):
    line, stops = COMMANDS[name]
    arguments = [*(word.format(folder) for word in line.split()), "--device", "cpu", "--out"]
    unbroken = command([*arguments, tmp_path / "unbroken"])
    assert unbroken.status == 0, unbroken.errors
    for number, status in ((SIGKILL, -SIGKILL), (SIGINT, 130)):
        out, computed = tmp_path / number.name, []
        for function, count in stops:
            stopped = command([*arguments, out], stop_at, function, count, number)
            assert stopped.status == status and "Traceback" not in stopped.errors, (function, stopped.errors)
            assert not (out / "results.json").exists()
            computed += stopped.jobs if function == "fsync" else stopped.jobs[:-1]  # the last was not stored
        finished = command([*arguments, out])
        assert finished.status == 0, finished.errors
        assert without_plans(computed + finished.jobs) == without_plans(unbroken.jobs)
        assert outputs(out) == outputs(tmp_path / "unbroken")


def test_a_second_process_is_refused_until_the_first_ends(folder, tmp_path):
    out = tmp_path / "out"
    decompose = [
        "decompose",
        "--model",
        str(folder / "model"),
        "--test",
        "1",
        "--seeds",
        "0",
        "--out",
        str(out),
    ]
    ours, theirs = FORKS.Pipe()
    with started(run_command, decompose, tmp_path, pause_in_a_job, [theirs]):
        theirs.close()
        assert ours.recv() == "computing"
        for arguments in (decompose, ["run", folder / "study.yaml", "--out", out]):
            second = command(arguments)
            assert second.status == 2 and f"another process is using the run folder {out}" in second.errors
    assert command(decompose).status == 0


def test_a_grid_search_goes_on_after_a_stop(tmp_path, monkeypatch, capsys):
    engine, calls, stop_at = icl.Engine.load(make_speaker(tmp_path / "speaker"), "cpu"), [], [3]
    scores = icl.neuron_scores(engine, [], "random")
    arguments = engine, [chat(text) for text in sentences(12)], ["yes"] * 12, scores, [0.1, 0.5], [1.5, 3]
    monkeypatch.setattr(
        trials, "in_groups", lambda masked, *_: filter(None, [range(len(masked))[:5], range(5, len(masked))])
    )
    whole, real = icl.grid_search(*arguments), trials.greedy_matches

    def counted(*given):
        calls.append(len(given[1]))
        if len(calls) == stop_at[0]:
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(trials, "greedy_matches", counted)
    with pytest.raises(KeyboardInterrupt):
        icl.grid_search(*arguments, out=tmp_path / "grid")
    assert capsys.readouterr().err.count("Searching") == 0
    assert icl.grid_search(*arguments, out=tmp_path / "grid", progress=True) == whole
    assert sum(calls) - calls[2] == whole.trials and "Searching the grid" in capsys.readouterr().err
    assert icl.grid_search(*arguments[:3], -scores, *arguments[4:], out=tmp_path / "grid") != whole
