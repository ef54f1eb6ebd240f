"""Charts of a vector: its accuracy at each layer, the heads that it is made of, and I2CL's coefficients."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from icl_engine.report.charts.canvas import PALETTE, RED, Chart, chart, frame_cell, heat_map, legend
from icl_engine.report.tables.run import layer_tie
from icl_engine.results.run import MixingRecord, VectorRecord


def layer_chart(vectors: Sequence[VectorRecord]) -> list[Chart]:
    vectors = [vector for vector in vectors if vector.layers]

    def draw(axes: Axes) -> None:
        entries = {}
        for number, vector in enumerate(vectors):
            scores = {each.layer: 100 * each.accuracy for each in vector.layers}
            assert vector.layer is not None
            colour = PALETTE[number % len(PALETTE)]
            (line,) = axes.plot(list(scores), list(scores.values()), "o-", color=colour, ms=3, clip_on=False)
            (chosen,) = axes.plot(
                vector.layer, scores[vector.layer], "o", mec=RED, mfc="none", ms=10, clip_on=False
            )
            if len(vectors) > 1:
                entries[vector.category] = line
        axes.set(xlabel="Layer", ylabel="Training accuracy (%)", ylim=(0, max(10, axes.get_ylim()[1])))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        legend(axes, entries | {"Chosen": chosen})

    title = "Accuracy on the training rows, by the layer at which the vector is patched in."
    title = f"{title} {layer_tie(vectors[0])}".strip() if len(vectors) == 1 else title
    return [chart("vector-layers", title, (5.8, 1.9), draw)] if vectors else []


def mixing_charts(vectors: Sequence[VectorRecord]) -> list[Chart]:
    return [_mixing_chart(vector.category, vector.mixing) for vector in vectors if vector.mixing]


def _mixing_chart(category: str, mixing: MixingRecord) -> Chart:
    def draw(axes: Axes) -> None:
        entries = {}
        for name, values, style in (("own", mixing.scales, "-"), ("mean", mixing.strengths, "--")):
            for sublayer, by_layer, colour in zip(
                ("Attention", "FFN"), np.array(values).T, PALETTE, strict=False
            ):
                (entries[f"{sublayer} {name}"],) = axes.plot(by_layer, style, color=colour)
        axes.set(xlabel="Layer", ylabel="Coefficient")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        legend(axes, entries)

    of = f" on {category}" if category else ""
    title = (
        f"What multiplies each sublayer's own output{of}, and the demonstrations' mean that is added to it."
    )
    return chart(f"mixing-{category}", title, (5.8, 1.9), draw)


def head_charts(vectors: Sequence[VectorRecord]) -> list[Chart]:
    return [_head_chart(vector) for vector in vectors if vector.head_effects]


def _head_chart(vector: VectorRecord) -> Chart:
    effects = 100 * np.array(vector.head_effects).T  # [heads, layers]
    reach = np.abs(effects).max() or 1

    def draw(axes: Axes) -> None:
        heat_map(axes, effects, "RdBu", -reach, reach, "Effect (points)")
        frames = [frame_cell(axes, layer, head, ec="black", lw=1) for layer, head in vector.heads or ()]
        axes.set(xlabel="Layer", ylabel="Head")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        legend(axes, {"In the vector": frames[0]} if frames else {})

    of = f" on {vector.category}" if vector.category else ""
    title = f"Each head's effect{of}: the rise in the right answer's probability when its mean is patched in."
    height = float(np.clip(0.18 * len(effects), 1.5, 4))
    return chart(f"heads-{vector.category}", title, (5.4, height), draw)
