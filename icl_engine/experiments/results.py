"""What an experiment hands its caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icl_engine.files import PathLike
from icl_engine.neurons.mask import Mask
from icl_engine.results.folder import PAGE, AnyResults, mask_file, read_responses, read_results, write_run
from icl_engine.results.run import AmplifyResults, Response
from icl_engine.results.study import StudyResults

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False)
class Results:
    """`data` is what results.json holds. Its keys are attributes too, as in `results.accuracy`."""

    record: AnyResults
    response_records: Sequence[Response] = ()
    masks: Mapping[str, Mask] = field(default_factory=dict)  # by category; "" where the task has none

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.record.as_json()

    @cached_property
    def responses(self) -> list[dict[str, Any]]:
        """What responses.jsonl holds."""
        return [response.as_json() for response in self.response_records]

    @property
    def mask(self) -> Mask | None:
        return self.masks.get("")

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __getattr__(self, key: str) -> Any:
        if "record" not in vars(self) or key not in self.data:  # it has no record while it is unpickled
            raise AttributeError(key)
        return self.data[key]

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each condition."""
        from icl_engine.report.frames import results_frame

        return results_frame(self.record)

    def __repr__(self) -> str:
        from icl_engine.report.terminal import results_text

        return results_text(self.record)

    def _repr_html_(self) -> str:
        from icl_engine.report.frames import notebook_html

        return notebook_html(self.record)

    def save(self, folder: PathLike) -> None:
        """Write a run folder. The files of another run that is there move to `earlier/`."""
        from icl_engine.report.page import write_report

        path = Path(folder).expanduser()
        masks = {category: mask.to_bytes() for category, mask in self.masks.items()}
        write_run(path, self.data, self.response_records, masks)
        write_report([path], path / PAGE)


def load_run(folder: PathLike) -> Results:
    """What `amplify` or `compare` returned, from the folder that it wrote. A study's folder opens too."""
    path = Path(folder).expanduser()
    record = read_results(path)
    if isinstance(record, StudyResults):
        return Results(record)
    categories = [mask.category for mask in record.masks] if isinstance(record, AmplifyResults) else []
    masks = {category: Mask.load(path / mask_file(category)) for category in categories}
    return Results(record, read_responses(path, record), masks)
