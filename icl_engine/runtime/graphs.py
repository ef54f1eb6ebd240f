"""Decode steps replayed from CUDA graphs, one for each bucket of batch sizes.

A graph holds addresses, so all that it reads stays in place: its inputs, the table of gains and the cache.
"""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from icl_engine.kernels.attention import Plan
from icl_engine.model.backends.cuda import CudaOps, bucket
from icl_engine.model.layers.batch import Batch
from icl_engine.model.step import Step, by_block
from icl_engine.model.transformer import Transformer
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.memory import MOST_SEQUENCES

FEWEST_ROWS = 8  # a smaller batch is no faster: reading the weights takes the time


class Inputs:
    """The batch of one bucket. Padding rows read no span, and write to the spare slot."""

    def __init__(self, ops: CudaOps, rows: int, spare_slot: int, long: bool) -> None:
        self.rows, self.block_rows, self.spare_slot = rows, ops.block_rows(rows), spare_slot
        blocks = -(-rows // self.block_rows)
        # A row reads a span for each prompt of its wave at most, and seldom as many for its pages and for gaps.
        most_spans = rows * 2 * MOST_SEQUENCES
        self.columns, spans, offsets = (
            torch.zeros(shape, dtype=torch.int32, device=ops.device)
            for shape in ((4, rows), (most_spans, 5), (blocks + 1,))
        )
        tokens, positions, slots, gain_rows = self.columns
        self.batch = Batch(tokens, positions, slots, gain_rows, Plan(positions, spans, offsets), long)

    def fill(self, step: Step) -> bool:
        """Write the step into the buffers, or return False if it has more spans than they hold."""
        columns = np.repeat(np.array([[0], [0], [self.spare_slot], [0]], np.int32), self.rows, axis=1)
        columns[:, : len(step.tokens)] = step.tokens, step.positions, step.slots, step.gain_rows
        spans, offsets = by_block(step.spans, self.rows, self.block_rows)
        if len(spans) > len(self.batch.plan.spans):
            return False
        buffers = self.columns, self.batch.plan.spans[: len(spans)], self.batch.plan.offsets
        for buffer, values in zip(buffers, (columns, spans, offsets), strict=True):
            buffer.copy_(torch.from_numpy(values), non_blocking=True)
        return True


class Recorder:
    """Captures graphs that share their memory: a replay may overwrite what an earlier one returned.

    They also share the stream's cuBLAS workspace, which torch frees with any one of them, so all go together.
    """

    def __init__(self, device: torch.device) -> None:
        # torch deals out a few streams in turn. Those of high priority seldom hold another's graphs.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self.restart()

    def restart(self) -> None:
        """Take a new memory pool, since torch cannot reuse one whose graphs are all gone."""
        self.pool = torch.cuda.graph_pool_handle()

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # What a capture forbids happens in a first plain run: compiling, timing and cuBLAS's set-up.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            run()
        torch.cuda.current_stream().wait_stream(self.stream)

        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting some other graph would spoil the capture
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails leaves its own current
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                output = run()
        finally:
            if collecting:
                gc.enable()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@dataclass(frozen=True)
class Graph:
    inputs: Inputs
    replay: Callable[[], Tensor]


class GraphDecoder(Decoder):
    """Replays decode steps from graphs. In Triton's interpreter a replay is a plain call on the same buffers."""

    spare_slots = 1

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        assert isinstance(model.ops, CudaOps)
        self.ops = model.ops
        self.graphs: dict[tuple[int, bool, bool], Graph] = {}  # by bucket, whether masked, and whether long
        self.recorder = Recorder(self.ops.device) if self.ops.on_gpu else None
        self.table: Tensor | None = None
        self.table_source: Callable[[], Tensor | None] = lambda: None

    def release(self) -> None:
        held = self.cache is not None
        self.graphs.clear()
        self.table = None
        super().release()
        if held:
            torch.cuda.empty_cache()  # or a small tensor could settle in the old cache's block, and pin it all

    def reserve(self, slots: int) -> None:
        self.graphs.clear()
        torch.cuda.empty_cache()  # as in `release`, for the memory that scoring or the graphs left
        super().reserve(slots)

    def decode_step(self, step: Step, table: Tensor | None) -> Tensor:
        assert self.cache is not None
        table = None if table is None else self._in_place(table)
        rows = max(bucket(len(step.tokens)), FEWEST_ROWS)
        key = (rows, table is not None, step.long)
        graph = self.graphs.get(key)
        inputs = graph.inputs if graph else Inputs(self.ops, rows, spare_slot=self.capacity, long=step.long)
        if not inputs.fill(step):
            return super().decode_step(step, table)
        if not graph:
            graph = self.graphs[key] = Graph(inputs, self._capture(inputs.batch, self.cache, table))
        return graph.replay()[: len(step.tokens)].clone()

    def _in_place(self, table: Tensor) -> Tensor:
        """Return the buffer that the graphs read, holding `table`. A wave's table is copied once."""
        layers, masks, neurons = table.shape
        if self.table is None or self.table.shape[1] < masks:
            self.graphs.clear()
            self.table = table.new_ones(layers, bucket(masks), neurons)
        elif self.table_source() is table:
            return self.table
        self.table[:, :masks] = table
        self.table_source = weakref.ref(table)
        return self.table

    def _capture(self, batch: Batch, cache: Tensor, table: Tensor | None) -> Callable[[], Tensor]:
        model = self.model

        def run() -> Tensor:
            return model.logits(model.forward(batch, cache, table))

        if self.recorder is None:
            return run
        if not self.graphs:
            self.recorder.restart()
        return self.recorder.capture(run)
