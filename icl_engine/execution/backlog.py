"""Prompts that wait for an answer. They wait on disk, so that memory does not grow with them."""

import json
import sqlite3
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from icl_engine.execution.labels import LabelTokens
from icl_engine.runtime.patches import Edit
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.tree import MaskedPrompt, in_groups

BATCH_PROMPTS, REQUEST_PROMPTS = 256, 2048


class Wanted(NamedTuple):
    """What is asked of a prompt."""

    decoding: Decoding
    labels: LabelTokens = LabelTokens()
    leaders_only: bool = False


class Backlog:
    """Holds prompts for an engine, or prompts for a remote model: one for each key."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")  # a temporary file, which goes however the process ends
        self.database.execute("CREATE TABLE waiting (key TEXT UNIQUE, wanted, gain_row, prompt, edits)")
        self.numbers: dict[Wanted, int] = {}
        self.edits: dict[tuple[Edit, ...], int] = {}

    def close(self) -> None:
        self.database.close()

    def __len__(self) -> int:
        return self.database.execute("SELECT count(*) FROM waiting").fetchone()[0]

    def add(self, key: str, wanted: Wanted, prompt: Any) -> None:
        number = self.numbers.setdefault(wanted, len(self.numbers))
        content: tuple[int, bytes | str, int]
        if isinstance(prompt, MaskedPrompt):
            content = (
                prompt.gain_row,
                prompt.tokens.tobytes(),
                self.edits.setdefault(prompt.edits, len(self.edits)),
            )
        else:
            content = 0, json.dumps(prompt), 0
        self.database.execute("INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?, ?)", (key, number, *content))

    def _grouped(self, order: str) -> Iterator[tuple[Wanted, Iterator[Any]]]:
        query = f"SELECT * FROM waiting WHERE wanted = ? ORDER BY {order}"
        for wanted in sorted(self.numbers, key=lambda wanted: wanted.decoding.max_new_tokens > 0):
            yield wanted, self.database.execute(query, [self.numbers[wanted]])

    def batches(self, most_rows: int) -> Iterator[tuple[Wanted, list[str], list[MaskedPrompt]]]:
        """Cut from sorted prompts. If they are stored in order, a resumed run forms the same ones."""
        edits = list(self.edits)
        for wanted, rows in self._grouped("gain_row, prompt, edits"):
            extra = wanted.decoding.max_new_tokens + wanted.labels.rows
            keys: list[str] = []
            prompts: list[MaskedPrompt] = []
            while True:
                for key, _, gain_row, content, number in islice(rows, BATCH_PROMPTS - len(keys)):
                    keys.append(key)
                    tokens = np.frombuffer(content, np.int32).copy()
                    prompts.append(MaskedPrompt(gain_row, tokens, edits=edits[number]))
                if not keys:
                    break
                size = len(next(in_groups(prompts, most_rows, BATCH_PROMPTS, extra)))
                yield wanted, keys[:size], prompts[:size]
                del keys[:size], prompts[:size]

    def requests(self) -> Iterator[tuple[Decoding, list[str], list[Any]]]:
        """Echoes first, so that a server that has none says so before any response is paid for."""
        for wanted, rows in self._grouped("rowid"):
            while some := list(islice(rows, REQUEST_PROMPTS)):
                yield wanted.decoding, [row[0] for row in some], [json.loads(row[3]) for row in some]
