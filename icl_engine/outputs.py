"""The rule for every file that a command hands its user: nothing that differs from the new file is ever replaced."""

import filecmp
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from zipfile import ZipFile, is_zipfile

from icl_engine.errors import Notice
from icl_engine.files import write_files

EARLIER = "earlier"
_MOST_NAMED = 5  # the most files that a message names


def write_outputs(contents: Mapping[Path, Iterable[bytes]]) -> None:
    """Write the files whole or not at all. Whatever has one of their names and other content is set aside."""
    write_files(contents, make_room)


def make_room(written: Mapping[Path, Path]) -> None:
    """Set aside each target that differs from the finished file which is about to take its name."""
    set_aside([target for target, new in written.items() if target.is_file() and not is_same(target, new)])


def set_aside(paths: Sequence[Path]) -> None:
    """Move files to a new folder earlier/N beside them, and say so."""
    for folder in dict.fromkeys(path.parent for path in paths):
        names = [path.name for path in paths if path.parent == folder]
        aside = next(path for number in count(1) if not (path := folder / EARLIER / str(number)).exists())
        aside.mkdir(parents=True)
        for name in names:
            (folder / name).rename(aside / name)
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        warnings.warn(
            f"Moved the earlier {', '.join(names[:_MOST_NAMED])}{more} to {aside}, so that nothing is overwritten.",
            Notice,
            stacklevel=1,
        )


def is_same(old: Path, new: Path) -> bool:
    """Tell whether two files have the same content. The time at which a workbook was saved does not count."""
    if old.suffix.lower() == ".xlsx" and is_zipfile(old):
        return _members(old) == _members(new)
    filecmp.clear_cache()  # it goes by sizes and times, which a quick edit may leave as they were
    return filecmp.cmp(old, new, shallow=False)


def _members(workbook: Path) -> dict[str, tuple[int, int]]:
    with ZipFile(workbook) as archive:
        return {
            x.filename: (x.file_size, x.CRC) for x in archive.infolist() if x.filename != "docProps/core.xml"
        }
