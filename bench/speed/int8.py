"""Prefill and decoding in int8, beside the engine's other types and other 8-bit runtimes, each with its error."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import starmap
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

from common import engine_setup, parser_for, save
from int8_peers import OPENVINO_SETTINGS, OpenVino, Ours, Runtime, Servers, divergences, server

from icl_engine.benchmark.machine import measure
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import Setup
from icl_engine.cli.flags import comma_list
from icl_engine.model.step import Indices, common_length, indices
from icl_engine.runtime.engine import Engine

PREFILL_TOKENS, OPENING_TOKENS, ROWS = 256, 4, (1, 8)


def texts(setup: Setup, count: int, length: int, skip: int) -> list[Indices]:
    """Cut the task's texts into prompts of one length."""
    tokens = setup.engine.tokenizer.encode_text(
        " ".join(row.text for row in setup.task.test[skip : skip + 400])
    )
    return [indices(tokens[at * length : (at + 1) * length]) for at in range(count)]


def agreeing_share(exact: str, found: str) -> float:
    """Return the share of a text that comes before the first difference."""
    return common_length(*(indices(list(text.encode())) for text in (exact, found))) / max(
        len(exact.encode()), 1
    )


def one_round(
    setup: Setup, runtimes: dict[str, Runtime], number: int, args: Any
) -> dict[str, dict[str, float]]:
    """Time each runtime in turn on each work. A step's time is that of `steps` + 1 tokens, less that of one."""
    found: dict[str, dict[str, float]] = {name: {} for name in runtimes}

    def timed(runtime: Runtime, prompts: list[Indices], tokens: int) -> Any:
        return measure(partial(runtime.write, prompts, tokens), setup.engine.device)

    prompts = texts(setup, args.prefills, PREFILL_TOKENS, 50 * number)
    for name, runtime in runtimes.items():
        found[name]["prefill"] = len(prompts) * PREFILL_TOKENS / timed(runtime, prompts, 1).seconds
    for rows in ROWS:
        prompts, written = texts(setup, rows, OPENING_TOKENS, 50 * number), {}
        for name, runtime in runtimes.items():
            start, whole = timed(runtime, prompts, 1), timed(runtime, prompts, args.steps + 1)
            found[name][f"decode_{rows}"] = rows * args.steps / (whole.seconds - start.seconds)
            written[name] = whole.output
            pairs = zip(written["float32"], whole.output, strict=True)
            found[name]["text_as_float32"] = mean(starmap(agreeing_share, pairs))
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, prompts=48)
    parser.add_argument(
        "--prefills", type=int, default=8, help=f"prompts of {PREFILL_TOKENS} tokens in a round"
    )
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--llama-cpp", action="store_true", help="add its Q8_0")
    parser.add_argument(
        "--ik-server", metavar="PROGRAM", help="add the Q8_0 of ik_llama.cpp, with its server"
    )
    parser.add_argument("--openvino", type=Path, metavar="FOLDER", help="add the model as exported in int8")
    parser.add_argument("--openvino-settings", type=comma_list(str), default=list(OPENVINO_SETTINGS))
    args = parser.parse_args(argv)
    setup = engine_setup(args)
    engine = setup.engine
    runtimes: dict[str, Runtime] = {"float32": Ours(engine)}
    runtimes |= {dtype: Ours(Engine.load(args.model, "cpu", dtype)) for dtype in ("bfloat16", "int8")}
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        if args.llama_cpp or args.ik_server:
            from llama_cpp import write_gguf

            file = write_gguf(args.model, Path(scratch) / "model.gguf", dtype="Q8_0")
            forks = {"llama.cpp": None} if args.llama_cpp else {}
            for name, fork in (forks | ({"ik_llama.cpp": args.ik_server} if args.ik_server else {})).items():
                single, batching = (
                    stack.enter_context(server(file, slots, longest, engine.config.vocab, fork))
                    for slots, longest in ((1, 2 * PREFILL_TOKENS), (max(ROWS), args.steps + 32))
                )
                runtimes[name] = Servers(single, batching, args.steps + 32)
        for settings in args.openvino_settings if args.openvino else ():
            runtimes[f"OpenVINO, {settings}"] = OpenVino(args.openvino, settings, engine)

        asked = engine.tokenise(setup.prompts(setup.queries(args.prompts)))
        logprobs = {name: runtime.logprobs(asked) for name, runtime in runtimes.items()}
        for runtime in runtimes.values():  # to warm it up
            runtime.write(texts(setup, 1, PREFILL_TOKENS, 0), 2)
        rounds = [one_round(setup, runtimes, number + 1, args) for number in range(args.rounds)]
    results = []
    for name in runtimes:
        row = {"runtime": name, "kl": divergences(logprobs["float32"], logprobs[name]).mean().item()}
        row |= {key: median(each[name][key] for each in rounds) for key in rounds[0][name]}
        for key in ("prefill", *(f"decode_{rows}" for rows in ROWS)):
            ratios = sorted(each["int8"][key] / each[name][key] for each in rounds)
            row[f"{key}_ratio"] = [median(ratios), ratios[0], ratios[-1]]
        print(row)
        results.append(row)
    save(args.save, describe(setup, results))


if __name__ == "__main__":
    main()
