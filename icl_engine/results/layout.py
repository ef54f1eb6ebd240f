"""Converting between typed results, which have a row for each condition and reading, and the JSON of results.json.

In the file, a row of `amplify` holds its other readings, a run's mask has some of its figures at the top, and
`decompose` lists its baselines apart. docs/formats.md describes that layout, which programs rely on.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from icl_engine.choices import AMPLIFY_READINGS, READINGS
from icl_engine.results.row import row_name
from icl_engine.scoring.summary import Summary

Json = dict[str, Any]
_OF_THE_MASK = ("gap_closed", "versus_random", "versus_baseline")
_BASELINES = ("baseline", "baseline_readings", "other_baselines")


def as_stored(typed: Json) -> Json:
    """Arrange the dump of a run's or a study's record as its file has it."""
    data = {key: value for key, value in typed.items() if key not in ("rows", "asked")}
    if typed["kind"] == "study":
        return data | {"results": _nested(typed["rows"])}
    rows = {_name(row): row for row in typed["rows"]}
    if typed["kind"] == "decompose":
        first, *others = (row for row in rows.values() if row["condition"] == row["measured_from"])
        return data | {
            "baseline": first,
            "baseline_readings": [row for row in others if row["condition"] == first["condition"]],
            "other_baselines": [row for row in others if row["condition"] != first["condition"]],
            "results": [rows[name] for name in typed["asked"]],
        }

    def accuracies(conditions: Iterable[str], reading: str = "free") -> dict[str, float] | None:
        return {
            x: rows[name]["accuracy"] for x in conditions if (name := row_name(x, reading)) in rows
        } or None

    nested = {row["condition"]: _without(row, _OF_THE_MASK) for row in _nested(typed["rows"])}
    beside = [condition for condition in nested if condition not in typed["asked"]]
    only_mask: Json = next((mask for mask in typed["masks"] if not mask["category"]), {})
    return data | {
        "p": only_mask.get("p"),
        "alpha": only_mask.get("alpha"),
        "accuracy": accuracies(typed["asked"]),
        **{str(reading): accuracies(typed["asked"], reading) for reading in AMPLIFY_READINGS[1:]},
        "baselines": accuracies(beside),
        **{key: rows["amplified"][key] for key in _OF_THE_MASK},
        "results": [nested[condition] for condition in typed["asked"]],
        "baseline_results": [nested[condition] for condition in beside],
    }


def as_typed(data: Json) -> Json:
    """Arrange the JSON of a results.json for its record, which also keeps that JSON as it is."""
    results = data["results"]
    if data["kind"] == "study":
        rows = list(_flat(results))
    elif data["kind"] == "decompose":
        baselines = [data["baseline"], *data.get("baseline_readings", []), *data.get("other_baselines", [])]
        rows = _baselines_first(baselines, results)
    else:
        of_mask = {key: data.get(key) for key in _OF_THE_MASK}
        listed = [*results, *data.get("baseline_results", [])]
        rows = list(_flat(row | of_mask if row["condition"] == "amplified" else row for row in listed))
    kept = _without(data, ("results", "baseline_results", *_BASELINES))
    return kept | {"rows": rows, "asked": list(map(_name, results)), "file": data}


def _baselines_first(baselines: Iterable[Json], rows: list[Json]) -> list[Json]:
    """Put the rows of `decompose` in the order of its tables: by reading, and each after its baseline."""
    ordered = {}
    for baseline in sorted(baselines, key=lambda row: READINGS.index(row.get("reading", "free"))):
        ordered[_name(baseline)] = baseline
        ordered |= {_name(row): row for row in rows if _name(row, "measured_from") == _name(baseline)}
    return list(ordered.values())


def _name(row: Json, key: str = "condition") -> str:
    return row_name(row.get(key, "zero-shot"), row.get("reading", "free"))


def _without(data: Json, keys: Iterable[str]) -> Json:
    return {key: value for key, value in data.items() if key not in keys}


def _nested(rows: Iterable[Json]) -> list[Json]:
    """Fold each row of `amplify` into the row of its free reading, which comes just before."""
    nested: list[Json] = []
    for row in rows:
        if row.get("setting"):
            nested.append(row)
            continue
        reading, trained = row["reading"], row.get("training_accuracy")
        if reading == "free":
            nested.append(row | {"readings": None, "training_accuracy": None})
        free = nested[-1]
        if reading != "free":
            free["readings"] = (free["readings"] or {}) | {
                reading: {x: row[x] for x in Summary.model_fields if x in row}
            }
        if trained is not None:
            free["training_accuracy"] = (free["training_accuracy"] or {}) | {reading: trained}
    return nested


def _flat(rows: Iterable[Json]) -> Iterator[Json]:
    for row in rows:
        trained, free = row.get("training_accuracy") or {}, _without(row, ["readings"])
        yield free | {"training_accuracy": trained.get("free")}
        for reading, figures in (row.get("readings") or {}).items():
            yield (
                _without(free, _OF_THE_MASK)
                | figures
                | {"reading": reading, "training_accuracy": trained.get(reading)}
            )
