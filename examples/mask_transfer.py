"""Whether a mask tuned on one task helps on another: python examples/mask_transfer.py [MODEL] [SOURCE] [TARGET]"""

import sys

import icl_engine as icl


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    source: str = "sample",
    target: str = "sst2",
    train: int = 48,
    test: int = 100,
) -> None:
    engine, masks = icl.Engine.load(model), {}
    for name, task in (("source", source), ("target", target)):
        masks[name] = icl.amplify(
            engine, task, train=train, test=test, reading="free", out=f"transfer/{name}"
        ).mask

    print(icl.compare(engine, target, settings="zero-shot", masks=masks, test=test, out="transfer/compared"))
    overlap = masks["source"].overlap(masks["target"], p=0.05)
    print(
        f"Their top neurons have {overlap.shared:,} in common, where chance gives {overlap.chance_by_layer:,.0f}."
    )


if __name__ == "__main__":
    main(*sys.argv[1:4])
