"""How far the order of the same demonstrations moves accuracy: python examples/order_sensitivity.py [MODEL] [TASK]"""

import sys

import icl_engine as icl


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", task: str = "sample", test: int = 100) -> None:
    run = icl.compare(
        model,
        task,
        settings="icl",
        shots=4,
        seeds=[0, 1],
        orders=6,
        reading="ranked",
        test=test,
        out="orders",
    )
    runs = run.to_pandas(each_run=True).query("setting == 'icl'")
    print(runs.pivot(index="seed", columns="order", values="accuracy").round(2))
    print(f"From {runs.accuracy.min():.0%} to {runs.accuracy.max():.0%}. The page is orders/report.html.")


if __name__ == "__main__":
    main(*sys.argv[1:3])
