"""What int8 changes: the KL divergence from float32 at the answer, beside llama.cpp's Q8_0, and accuracy."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from common import attribution, engine_setup, parser_for, save
from int8_peers import Ours, divergences, server

from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import SHOTS, Setup
from icl_engine.methods.finders import FIXED_CELL
from icl_engine.methods.scores import neuron_scores
from icl_engine.methods.search.matches import greedy_matches
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.scoring.intervals import paired_interval

# By name: the demonstrations, and the mask's scores, share of neurons and gain.
CONDITIONS: dict[str, tuple[int, tuple[str, float, float] | None]] = {
    "zero-shot": (0, None),
    "few-shot": (SHOTS, None),
    "attribution 0.05 1.3": (0, ("attribution", 0.05, 1.3)),
    "random 0.25 1.7": (0, ("random", *FIXED_CELL)),
    "random 0.05 2.5": (0, ("random", 0.05, 2.5)),
    "few-shot, random 0.05 2.5": (SHOTS, ("random", 0.05, 2.5)),
    "random 0.5 2.5": (0, ("random", 0.5, 2.5)),
}


def conditions(setup: Setup, names: Sequence[str]) -> Iterator[tuple[str, int, Mask | None]]:
    scores = {
        "attribution": partial(attribution, setup),
        "random": partial(neuron_scores, setup.engine, [], "random"),
    }
    for name in names:
        shots, cell = CONDITIONS[name]
        yield name, shots, cell and Mask.top(scores[cell[0]](), *cell[1:])


def divergence(setup: Setup, rounded: Engine, shots: int, mask: Mask | None, args: Any) -> dict[str, float]:
    prompts = setup.engine.tokenise(setup.prompts(setup.queries(args.prompts), shots))
    exact, found = Ours(setup.engine, mask).logprobs(prompts), {"int8": Ours(rounded, mask).logprobs(prompts)}
    if args.llama_cpp:
        from llama_cpp import write_gguf

        with TemporaryDirectory() as scratch:
            file = write_gguf(args.model, Path(scratch) / "model.gguf", mask and mask.gains, "Q8_0")
            with server(file, 1, max(map(len, prompts)) + 2, rounded.config.vocab) as peer:
                found["Q8_0"] = peer.logprobs(prompts)
    return {f"kl_{name}": divergences(exact, each).mean().item() for name, each in found.items()}


def accuracy(setup: Setup, rounded: Engine, shots: int, mask: Mask | None, args: Any) -> dict[str, Any]:
    queries = setup.queries(args.accuracy_rows)
    prompts = [MaskedPrompt(0, tokens) for tokens in rounded.tokenise(setup.prompts(queries, shots))]
    work = prompts, [mask and mask.gains], [query.answers for query in queries], Decoding()
    exact, found = (np.array(greedy_matches(engine, *work)) for engine in (setup.engine, rounded))
    return {
        "rows": len(queries),
        "float32": exact.mean(),
        "int8": found.mean(),
        "interval": paired_interval(exact, found),
        "changed": int((exact != found).sum()),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, prompts=48)
    parser.add_argument("--llama-cpp", action="store_true", help="add its Q8_0, with the mask in its weights")
    parser.add_argument("--accuracy-rows", type=int, help="measure accuracy on so many rows, in place of KL")
    parser.add_argument(
        "--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS), metavar="NAME"
    )
    args, results = parser.parse_args(argv), []
    setup, rounded = engine_setup(args), Engine.load(args.model, "cpu", "int8")
    measured = accuracy if args.accuracy_rows else divergence
    for name, shots, mask in conditions(setup, args.conditions):
        results.append({"condition": name} | measured(setup, rounded, shots, mask, args))
        print(results[-1], flush=True)
        save(args.save, describe(setup, results))


if __name__ == "__main__":
    main()
