"""Prompts that wait for an answer. They wait on disk, so that memory does not grow with them."""

import json
import sqlite3
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np

from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.tree import MaskedPrompt, in_groups

BATCH_PROMPTS, REQUEST_PROMPTS = 256, 2048


class Backlog:
    """Holds prompts for an engine, or prompts for a remote model: one for each key."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")  # a temporary file, which goes however the process ends
        self.database.execute("CREATE TABLE waiting (key TEXT UNIQUE, decoding, gain_row, prompt)")
        self.decodings: dict[Decoding, int] = {}

    def close(self) -> None:
        self.database.close()

    def __len__(self) -> int:
        return self.database.execute("SELECT count(*) FROM waiting").fetchone()[0]

    def add(self, key: str, decoding: Decoding, prompt: Any) -> None:
        number = self.decodings.setdefault(decoding, len(self.decodings))
        row, content = prompt.order() if isinstance(prompt, MaskedPrompt) else (0, json.dumps(prompt))
        self.database.execute(
            "INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?)", (key, number, row, content)
        )

    def _by_decoding(self, order: str) -> Iterator[tuple[Decoding, Iterator[Any]]]:
        rows = self.database.execute(f"SELECT * FROM waiting ORDER BY decoding, {order}")
        for number, members in groupby(rows, lambda row: row[1]):
            yield list(self.decodings)[number], members

    def batches(self, most_rows: int) -> Iterator[tuple[Decoding, list[str], list[MaskedPrompt]]]:
        """Cut from sorted prompts. If they are stored in order, a resumed run forms the same ones."""
        for decoding, rows in self._by_decoding("gain_row, prompt"):
            keys: list[str] = []
            prompts: list[MaskedPrompt] = []
            while True:
                for key, _, gain_row, tokens in islice(rows, BATCH_PROMPTS - len(keys)):
                    keys.append(key)
                    prompts.append(MaskedPrompt(gain_row, np.frombuffer(tokens, np.int32).copy()))
                if not keys:
                    break
                size = len(next(in_groups(prompts, most_rows, BATCH_PROMPTS, decoding.max_new_tokens)))
                yield decoding, keys[:size], prompts[:size]
                del keys[:size], prompts[:size]

    def requests(self) -> Iterator[tuple[Decoding, list[str], list[Any]]]:
        for decoding, rows in self._by_decoding("rowid"):
            while some := list(islice(rows, REQUEST_PROMPTS)):
                yield decoding, [row[0] for row in some], [json.loads(row[3]) for row in some]
