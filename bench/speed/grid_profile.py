"""Where one grid cell's time goes, and how near its prefill comes to the matrix rate."""

import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from common import parser_for, save, setup_from

from icl_engine.benchmark.machine import matrix_rate, measure_cold
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import GridCell

PREFILL = ("_prefill", "_logits_after_prompts")
OPERATIONS = ("linear", "attention", "swiglu", "add_norm", "rope_store", "embed", "argmax")


def main(argv: Sequence[str] | None = None) -> None:
    args, rounds = parser_for(__doc__).parse_args(argv), []
    with setup_from(args) as setup:
        engine, work = setup.engine, GridCell(setup, args.prompts)
        decoder, seconds, flops = (
            engine.decoder,
            defaultdict[str, float](float),
            defaultdict[str, float](float),
        )

        def watch(owner: object, name: str) -> None:
            inner = getattr(owner, name)

            def timed(*arguments: Any, **options: Any) -> Any:
                rows, outputs, started = decoder.rows_computed, decoder.outputs_computed, time.perf_counter()
                result = inner(*arguments, **options)
                seconds[name] += time.perf_counter() - started
                flops[name] += work.flops(decoder.rows_computed - rows, decoder.outputs_computed - outputs)
                return result

            setattr(owner, name, timed)

        for name in PREFILL:
            watch(decoder, name)
        for name in OPERATIONS:
            watch(engine.ops, name)
        work.ours()
        for _ in range(args.rounds):
            before = matrix_rate(engine)
            seconds.clear()
            flops.clear()
            whole = measure_cold(work.ours, engine).seconds
            seconds["_prefill"] = sum(seconds.pop(name) for name in PREFILL)
            shares = {name.strip("_"): spent / whole for name, spent in seconds.items()}
            prefill_rate = flops["_prefill"] / seconds["_prefill"]
            rate = (before + matrix_rate(engine)) / 2
            rounds.append(
                {"seconds": whole, "matrix_rate": rate, "prefill_of_rate": prefill_rate / rate} | shares
            )
        for key in rounds[0]:
            values = [each[key] for each in rounds]
            print(f"{key:16}{median(values):10.3g}  ({min(values):.3g} to {max(values):.3g})")
        save(args.save, describe(setup, rounds))


if __name__ == "__main__":
    main()
