"""The prefix tree against sets of prefixes, on prompts from so few tokens that they often share."""

import random
from itertools import pairwise

import numpy as np

from icl_engine.model.step import indices
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree


def cases():
    for seed in range(150):
        draw = random.Random(seed)
        # 1 and 257 have the same first byte.
        prompts = [draw.choices([1, 1, 256, 257], k=draw.randint(1, 7)) for _ in range(draw.randint(1, 14))]
        yield draw, [MaskedPrompt(draw.randrange(1 + seed % 3), indices(tokens)) for tokens in prompts]


def prefixes(paths):
    return {(p.gain_row, *p.tokens[: end + 1].tolist()) for p in paths for end in range(len(p.tokens))}


def test_each_prefix_is_one_row_that_reads_its_own_tokens_alone():
    for draw, paths in cases():
        paths.sort(key=MaskedPrompt.order)
        tree, slots, read, outputs = PrefixTree(paths), {}, {}, set()
        for rows in np.array_split(tree.step.slots, draw.randint(1, tree.rows)):
            step = tree.step.part(rows, tree.step.outputs)
            slots |= {
                s: rest
                for s, *rest in zip(step.slots, step.positions, step.tokens, step.gain_rows, strict=True)
            }
            for row, own in enumerate(step.slots):
                keys = sorted(
                    (position + i, slot + i)
                    for slot, length, position, begin, end in step.spans.tolist()
                    for i in range(length)
                    if begin <= row < end and position + i <= step.positions[row]
                )
                positions, tokens, masks = zip(*(slots[slot] for _, slot in keys), strict=True)
                assert list(positions) == [position for position, _ in keys] == list(range(len(keys)))
                assert keys[-1][1] == own and len(set(masks)) == 1
                read[own] = (masks[0], *tokens)
            outputs |= set(step.slots[step.outputs])
        assert sorted(read.values()) == sorted(prefixes(paths)) and tree.rows == len(read)
        assert outputs == set(tree.last_rows)
        for index, path in enumerate(paths):
            assert read[tree.last_rows[index]] == (path.gain_row, *path.tokens)
            assert [read[row] for row in tree.rows_of(index)] == sorted(prefixes([path]))


def test_groups_hold_every_path_once_and_fit():
    for draw, paths in cases():
        rows, count, extra = draw.randint(1, 30), draw.randint(1, 8), draw.randint(0, 3)
        groups = list(in_groups(paths, rows, count, extra))
        assert sorted(np.concatenate(groups)) == list(range(len(paths)))

        def fits(group, paths=paths, rows=rows, count=count, extra=extra):
            return len(group) <= count and len(prefixes(paths[i] for i in group)) + extra * len(group) <= rows

        assert all(fits(group) or len(group) == 1 for group in groups)
        assert not any(fits([*group, after[0]]) for group, after in pairwise(groups))
