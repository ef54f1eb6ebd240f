"""Makes a release's fixtures. With that release installed, in `tests`: python -m release.record FOLDER

Run folders name the place where they were made, so record in a temporary folder, and then move it here.
"""

import inspect
import json
import os
import sys
import zlib
from pathlib import Path
from unittest.mock import patch

from speakers import make_speaker, write_task

import icl_engine as icl
from icl_engine.cli.main import build_parser, main

SERVER = "http://127.0.0.1:9/v1"  # never called: its client is replaced
STUDY = """\
version: 1
about: Every part of a study.
tasks: [films.yaml]
models: [./speaker]
amplify: {methods: [attribution], shots: 2, seeds: [0, 1], train: all, ps: [0.4], alphas: [2.0], search: full}
decompose: {settings: [icl, di], shots: [1, 2], seeds: [0], placement: system, max_new_tokens: 8}
paper:
  title: A paper
  tables:
    - {source: Table 1, measure: accuracy, columns: [films, mean], percent: {Big: {zero-shot: [12.3, 12.3]}}}
"""
LOCAL = "films.yaml --model speaker --device cpu --shots 2"
REMOTE = f"decompose films.yaml --api-base {SERVER} --shots 2 --seeds 0,1"
COMMANDS = {
    "amplify": f"amplify {LOCAL} --method attribution --ps 0.1,0.4 --alphas 1.2,2 --out amplify",
    "tuned": f"amplify {LOCAL} --train 6 --out tuned",
    "decompose": f"decompose {LOCAL} --settings icl,wrong-labels --seeds 0,1 --placement system --out decompose",
    "vector": f"amplify {LOCAL} --method task-vector --train 6 --out vector",
    "conditions": f"decompose {LOCAL} --demos retrieval,bm25 --label-words flipped --reading free,calibrated "
    "--masks m=tuned --seeds 0 --out conditions",
    "study": "run study.yaml --device cpu --out study",
    # With no --out, these find their stores by the name of the folder.
    "chat": f"{REMOTE} --model chat --train all",
    "completions": f"{REMOTE} --model plain --api completions --temperature 0.7 --top-k 5",
    "long-labels": f"decompose long.yaml --api-base {SERVER} --model chat --shots 1 --seeds 0",
    "extra-body": f'{REMOTE} --model chat --extra-body {{"reasoning_effort":"low","user_token":"made-up"}}',
    "echoes": f"decompose films.yaml --api-base {SERVER} --model plain --api completions --settings zero-shot "
    "--reading ranked",
}
PREDICTIONS = {  # the run and the condition, by the name of the output
    "tuned.csv": "tuned amplified",
    "few-shot.csv": "tuned few-shot",
    "retrieval.csv": "tuned retrieval",
    "embeddings.csv": "tuned embeddings",
    "vector.csv": "vector amplified",
    "conditions.csv": "conditions",
}
DOCUMENTED_METHODS = {"load", "save", "top", "overlap", "generate", "next_token_logits", "loglikelihood"}
DOCUMENTED_METHODS |= {"activations", "predict", "prompt", "to_pandas", "read"}
LONG_LABELS = {"a film that is good to see": {"values": "yes"}, "a film that is bad to see": {"values": "no"}}


def reply(**request):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    if request.get("extra_body", {}).get("echo"):  # a character is a token
        tokens = list(request["prompt"])
        echo = {"tokens": tokens, "token_logprobs": [-1 - ord(token) % 5 / 2 for token in tokens]}
        return Completion.construct(choices=[{"text": request["prompt"], "logprobs": echo}])
    texts = ["yes", "No.", "é", "It is a film that is good to see, and it goes on"]
    text = texts[zlib.crc32(json.dumps(request, sort_keys=True).encode()) % len(texts)]
    choice = {
        "message": {"content": text},
        "text": text,
        "finish_reason": "length" if "," in text else "stop",
    }
    return ChatCompletion.construct(choices=[choice], usage={"prompt_tokens": 7, "completion_tokens": 2})


def predict_command(name, out):
    run, *condition = PREDICTIONS[name].split()
    return [
        "predict",
        run,
        "test.csv",
        "--device",
        "cpu",
        "--out",
        out,
        *(f"--condition={x}" for x in condition),
    ]


def interface():
    """Each public call's parameters, and each command's flags."""
    calls = {name: getattr(icl, name) for name in icl.__all__ if name != "Error"}
    for owner in (icl.Engine, icl.Mask, icl.RemoteModel, icl.Results, icl.Task):
        names = DOCUMENTED_METHODS & set(dir(owner))
        calls |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in sorted(names)}
    (commands,) = build_parser()._subparsers._group_actions
    return {
        "calls": {
            name: [
                [each.name, each.kind.name, each.default is each.empty]
                for each in inspect.signature(call).parameters.values()
                if each.kind != each.VAR_KEYWORD
            ]
            for name, call in calls.items()
        },
        "flags": {
            name: sorted(flag for action in parser._actions for flag in action.option_strings)
            for name, parser in commands.choices.items()
        },
    }


def record(folder):
    folder.mkdir()
    os.chdir(folder)
    make_speaker("speaker")
    described = json.loads(write_task(Path(), train=8, test=4).read_text())
    Path("long.yaml").write_text(json.dumps(described | {"labels": LONG_LABELS}))
    Path("study.yaml").write_text(STUDY)
    with patch("openai.OpenAI") as opened:
        client = opened.return_value.__enter__.return_value
        client.chat.completions.create = client.completions.create = reply
        for line in COMMANDS.values():
            assert main(line.split()) == 0
    for name in PREDICTIONS:
        assert main(predict_command(name, f"predictions/{name}")) == 0
    Path("interface.json").write_text(json.dumps(interface() | {"commands": COMMANDS}) + "\n")
    stores = [Path(name, "store.sqlite") for name in ("tuned", "vector", "conditions")]
    for path in [*Path().rglob("report.html"), *Path().rglob(".lock"), *stores]:
        path.unlink()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
