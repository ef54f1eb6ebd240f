"""The rows of a pandas DataFrame or a `datasets.Dataset`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from icl_engine.tasks.text import Line

if TYPE_CHECKING:
    import datasets
    import pandas

Frame: TypeAlias = "pandas.DataFrame | datasets.Dataset"


def is_a(value: Any, package: str, name: str) -> bool:
    """Check a value's class without importing its package. If the value is of that class, the package is loaded."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def is_frame(value: Any) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "datasets", "Dataset")


def frame_name(frame: Any) -> str:
    return "DataFrame" if is_a(frame, "pandas", "DataFrame") else "Dataset"


def frame_lines(frame: Any, name: str) -> Iterator[Line]:
    """A row's place is its label in a DataFrame's index, or its index in a Dataset."""
    if not is_a(frame, "pandas", "DataFrame"):
        for index, cells in enumerate(dataset_records(frame)):
            yield Line(f"{name}, row {index}", list(cells), list(cells.values()))
        return
    names = [str(column) for column in frame.columns]
    # One missing value makes floats of a column of whole numbers.
    values = frame.convert_dtypes(convert_string=False).astype(object).where(frame.notna(), None)
    for index, *row in values.itertuples(name=None):
        yield Line(f"{name}, row {index}", names, [x.tolist() if hasattr(x, "tolist") else x for x in row])


def dataset_records(data: Any) -> list[dict[str, Any]]:
    """Return a data set's rows with each class as its name, because data sets number classes in different orders."""
    classes = class_names(data.features)
    return [
        cells | {column: class_name(cells[column], names) for column, names in classes.items()}
        for cells in data.to_list()
    ]


def class_names(features: Any) -> dict[str, list[str]]:
    """Return the class names of each column that is a `ClassLabel`, or a list of them."""
    return {
        column: names
        for column, feature in features.items()
        if (names := getattr(getattr(feature, "feature", feature), "names", None))
    }


def class_name(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [class_name(each, names) for each in value]
    return names[value] if value is not None and 0 <= value < len(names) else None  # a hidden label is -1


def is_missing(value: Any) -> bool:
    return "pandas" in sys.modules and value is sys.modules["pandas"].NA
