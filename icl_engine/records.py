"""The base of every typed result."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A typed result. Its JSON has a key for each field that was given, and no others.

    A key that a released format lacks needs a default. Keys that a later release adds are kept.
    """

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.model_dump(exclude_unset=True)))
