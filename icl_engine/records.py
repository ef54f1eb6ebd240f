"""The base of every typed result."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Its fields are the keys of its JSON, which holds those that were given and no others.

    A key that a released format lacks needs a default. Keys that a later release adds are kept.
    """

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.model_dump(exclude_unset=True)))
