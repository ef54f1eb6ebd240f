"""Prompts that wait for an answer. They wait on disk, so that memory does not grow with them."""

import json
import sqlite3
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from icl_engine.execution.labels import LabelTokens
from icl_engine.execution.session import Offsets
from icl_engine.runtime.interventions.edits import Edit
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.cutting import how_many_fit
from icl_engine.runtime.scheduling.scheduler import EXPECTED_TOKENS, MOST_SEQUENCES
from icl_engine.runtime.scheduling.tree import Branches, MaskedPrompt, Reused

REQUEST_PROMPTS = 2048
# A batch has more prompts than run at once, so that some can join late, unless they would take too much memory.
BATCH_PROMPTS, BATCH_TOKENS = 4 * MOST_SEQUENCES, 2**18


class Outputs(NamedTuple):
    """What to compute for a prompt: a response, the likelihoods of labels, or both."""

    decoding: Decoding
    labels: LabelTokens = LabelTokens()
    rankings: tuple[Offsets, ...] = ()  # as in `Ask`, and only where labels are dropped
    reuses: bool = False  # prompts with reused tokens get batches of their own
    continues: bool = False  # whether each prompt has a continuation of its own to score, as its one branch


class Backlog:
    """Holds one prompt for each key, either as an engine's tokens or as a remote model's text."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")  # a temporary file, which goes however the process ends
        self.database.execute(
            "CREATE TABLE waiting (key TEXT UNIQUE, outputs, gain_row, prompt, changes, branch)"
        )
        self.numbers: dict[Outputs, int] = {}
        self.changes: dict[tuple[tuple[Edit, ...], tuple[Reused, ...]], int] = {}

    def close(self) -> None:
        self.database.close()

    def __len__(self) -> int:
        return self.database.execute("SELECT count(*) FROM waiting").fetchone()[0]

    def add(self, key: str, outputs: Outputs, prompt: Any) -> None:
        number = self.numbers.setdefault(outputs, len(self.numbers))
        content: tuple[int, bytes | str, int, bytes | None]
        if isinstance(prompt, MaskedPrompt):
            changes = self.changes.setdefault((prompt.edits, prompt.reused), len(self.changes))
            branch = prompt.branches.predicted.tobytes() if prompt.branches else None
            content = prompt.gain_row, prompt.tokens.tobytes(), changes, branch
        else:
            content = 0, json.dumps(prompt), 0, None
        self.database.execute(
            "INSERT OR IGNORE INTO waiting VALUES (?, ?, ?, ?, ?, ?)", (key, number, *content)
        )

    def _grouped(self, order: str) -> Iterator[tuple[Outputs, Iterator[Any]]]:
        query = f"SELECT * FROM waiting WHERE outputs = ? ORDER BY {order}"
        for outputs in sorted(self.numbers, key=lambda outputs: outputs.decoding.max_new_tokens > 0):
            yield outputs, self.database.execute(query, [self.numbers[outputs]])

    def batches(self, most_rows: int) -> Iterator[tuple[Outputs, list[str], list[MaskedPrompt]]]:
        """Yield an engine's prompts in sorted batches. If they are stored in order, a resumed run forms the same.

        A batch has `most_rows` besides its first prompt, so that a long prefix does not crowd out those that share it.
        """
        changes = list(self.changes)
        for outputs, rows in self._grouped("gain_row, prompt, changes, branch"):
            extra = min(outputs.decoding.max_new_tokens, EXPECTED_TOKENS) + outputs.labels.rows
            keys: list[str] = []
            prompts: list[MaskedPrompt] = []
            while True:
                held = sum(len(prompt.tokens) for prompt in prompts)
                while len(keys) < (BATCH_PROMPTS if held < BATCH_TOKENS else MOST_SEQUENCES) and (
                    row := next(rows, None)
                ):
                    key, _, gain_row, content, number, branch = row
                    keys.append(key)
                    tokens = np.frombuffer(content, np.int32).copy()
                    branches = Branches.of([np.frombuffer(branch, np.int32)]) if branch else None
                    prompts.append(MaskedPrompt(gain_row, tokens, branches, *changes[number]))
                    held += len(tokens)
                if not keys:
                    break
                size = max(1, how_many_fit(prompts, most_rows + len(prompts[0].tokens), BATCH_PROMPTS, extra))
                yield outputs, keys[:size], prompts[:size]
                del keys[:size], prompts[:size]

    def requests(self) -> Iterator[tuple[Decoding, list[str], list[Any]]]:
        """Yield a remote model's prompts. Echoes go first, so a server without them fails before any is paid for."""
        for outputs, rows in self._grouped("rowid"):
            while some := list(islice(rows, REQUEST_PROMPTS)):
                yield outputs.decoding, [row[0] for row in some], [json.loads(row[3]) for row in some]
