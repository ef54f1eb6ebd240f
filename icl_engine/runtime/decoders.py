"""Which decoder serves a model's backend."""

from icl_engine.model.transformer import Transformer
from icl_engine.runtime.decoder import Decoder


def decoder_for(model: Transformer) -> Decoder:
    if model.ops.name == "cpu-native":
        from icl_engine.runtime.cpu_graphs import CpuGraphDecoder  # it needs the compiled module

        return CpuGraphDecoder(model)
    if not model.ops.replays_graphs:
        return Decoder(model)
    from icl_engine.runtime.graphs import GraphDecoder  # it needs Triton

    return GraphDecoder(model)
