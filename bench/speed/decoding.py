"""Decoding a few rows, where reading the weights takes the time: beside the memory's bandwidth and llama.cpp.

llama.cpp gets 16 bits a weight, as the engine has of a bfloat16 checkpoint: in bfloat16, and in float16.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import parser_for, save, setup_from
from peers import llama_cpp_server

from icl_engine.benchmark.machine import measure, measure_cold, sustained
from icl_engine.benchmark.suite import describe, weight_bytes
from icl_engine.benchmark.workloads import NEAR_TIE, Generation, Peer, Setup
from icl_engine.model.backends.cpu import on_huge_pages

ROWS = (1, 2, 4, 8)
# Short, so that prefill is a small part of the time that is taken off.
OPENINGS = [
    "Once upon a time",
    "The history of",
    "In the year",
    "Water is",
    "My dear",
    "A good",
    "We were",
    "To make",
]
MOST_READ_BYTES = 2**31


def bandwidth(values: torch.Tensor) -> float:
    """Return the bytes a second of the faster of two ways in which torch reads memory."""
    ones = torch.ones(4096)
    reads = values.sum, partial(torch.mv, values.view(-1, len(ones)), ones)
    return values.nbytes / min(sustained(read, values.device, 0.4) for read in reads)


def decoding(
    setup: Setup, rows: int, steps: int, rounds: int, peers: Mapping[str, Peer]
) -> Iterator[dict[str, Any]]:
    """A step's time is that of `steps` + 1 tokens, less that of one."""
    device, size = setup.engine.device, weight_bytes(setup.engine)
    first, whole = (Generation(setup, OPENINGS[:rows], count) for count in (1, steps + 1))
    whole.near_tie = NEAR_TIE["bfloat16"]  # llama.cpp rounds the inputs of its products
    values = on_huge_pages((min(size, MOST_READ_BYTES) // 16384 + 1, 4096), torch.float32).uniform_()
    for _ in range(rounds):
        before, start, ours = bandwidth(values), *(measure_cold(x.ours, setup.engine) for x in (first, whole))
        decoded = max(map(len, ours.output)) - 1
        seconds, rate = (ours.seconds - start.seconds) / max(decoded, 1), (before + bandwidth(values)) / 2
        row = {"step_seconds": seconds, "bandwidth": rate, "bandwidth_share": size / seconds / rate}
        for name, peer in peers.items():
            start, theirs = (measure(partial(work.theirs, peer), device) for work in (first, whole))
            row[f"ratio_{name}"] = (theirs.seconds - start.seconds) / decoded / seconds
            row[f"near_ties_{name}"] = whole.check(ours.output, theirs.output)
        yield row


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--peers", choices=["llama.cpp", "none"], default="llama.cpp")
    args, results = parser.parse_args(argv), []
    with setup_from(args) as setup, TemporaryDirectory() as scratch, ExitStack() as stack:
        peers, engine = {}, setup.engine
        for name in () if args.peers == "none" else ("bfloat16", "float16"):
            from llama_cpp import write_gguf

            file = write_gguf(engine.name, Path(scratch) / f"{name}.gguf", dtype=name)
            peers[name] = stack.enter_context(
                llama_cpp_server(file, max(ROWS), args.steps + 16, engine.end_tokens)
            )
            peers[name].generate(engine.tokenise(OPENINGS), 2, None)
        for rows in ROWS:
            rounds = list(decoding(setup, rows, args.steps, args.rounds, peers))
            medians = {key: median(each[key] for each in rounds) for key in rounds[0]}
            print(rows, "rows:", medians, flush=True)
            results.append({"rows": rows, **medians, "rounds": rounds})
        save(args.save, describe(setup, results))


if __name__ == "__main__":
    main()
