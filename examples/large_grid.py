"""Race 600 cells on training rows, then test the winner: python examples/large_grid.py [MODEL] [TASK]"""

import sys

import numpy as np

import icl_engine as icl

TRAIN, TEST = 64, 100


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", task_name: str = "sample") -> None:
    engine, task = icl.Engine.load(model), icl.load_task(task_name)

    def sample(
        rows: list[icl.Example], count: int
    ) -> tuple[list[list[dict[str, str]]], list[tuple[str, ...]]]:
        drawn = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:count]]
        system = {"role": "system", "content": task.instruction}
        return [[system, {"role": "user", "content": row.text}] for row in drawn], [
            row.answers for row in drawn
        ]

    chats, answers = sample(task.train, TRAIN)
    scores = icl.neuron_scores(engine, chats, "attribution", answers)
    ps, alphas = np.geomspace(0.005, 0.5, 20), np.linspace(1.02, 1.6, 30)
    grid = icl.grid_search(engine, chats, answers, scores, ps, alphas, search="race")
    print(f"{len(grid.cells)} cells in {grid.trials:,} trials, of {len(grid.cells) * len(chats):,}")
    if grid.best is None:
        print("Every cell scored 0.")
        return
    print(f"On training rows: {grid.best}. A dropped cell may be up to {grid.loss_bound:.0%} better.")

    # A grid of one cell measures exact match. With alpha 1 that is the unmasked model's.
    p, alpha, test = grid.best.p, grid.best.alpha, sample(task.test, TEST)
    random_scores = icl.neuron_scores(engine, chats, "random")
    for name, ranking, gain in (
        ("zero-shot", scores, 1),
        ("amplified", scores, alpha),
        ("random", random_scores, alpha),
    ):
        (cell,) = icl.grid_search(engine, *test, ranking, [p], [gain], search="full").cells
        print(f"{name:10} {cell.accuracy:.0%} of {len(test[0])} test rows")
    icl.Mask.top(scores, p, alpha, model=model, method="attribution").save("mask.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
