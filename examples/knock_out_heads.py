"""Which heads a few-shot answer needs: python examples/knock_out_heads.py [MODEL] [TASK]"""

import sys
from itertools import product

import torch

import icl_engine as icl

SHOTS, TOP = 5, 5


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", task_name: str = "sample", rows: int = 16
) -> None:
    engine, task = icl.Engine.load(model), icl.load_task(task_name)
    shown = "".join(f"{row.text} -> {row.answers[0]}\n" for row in task.train[:SHOTS])

    def logprobs(queries: list[icl.Example], patches: list) -> torch.Tensor:
        """Of each query's answer under each patch. One call computes each prompt once."""
        prompts = [f"{shown}{row.text} ->" for row in queries for _ in patches]
        answers = [f" {row.answers[0]}" for row in queries for _ in patches]
        found = engine.loglikelihood(prompts, answers, patch=patches * len(queries))
        return torch.tensor([each.logprob for each in found]).view(len(queries), -1)

    places = list(product(range(engine.config.layers), range(engine.config.heads)))
    silenced = [
        icl.Patch(layer, torch.zeros(engine.config.head_dim), "heads", head=head) for layer, head in places
    ]
    found = logprobs(task.train[SHOTS : SHOTS + rows], [None, *silenced])
    losses, top = (found[:, :1] - found[:, 1:]).mean(0).topk(TOP)
    for loss, index in zip(losses.tolist(), top.tolist(), strict=True):
        print("layer {:2} head {:2}: the answer loses {:.3f} in log-probability".format(*places[index], loss))

    # They were chosen on training rows, so test them on others, beside as many heads drawn at random.
    drawn = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:TOP]
    together = [tuple(silenced[index] for index in chosen) for chosen in (top, drawn)]
    whole, without, control = logprobs(task.test[:rows], [None, *together]).mean(0).tolist()
    print(f"On test rows: {whole:.3f}; without those heads {without:.3f}; without random ones {control:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
