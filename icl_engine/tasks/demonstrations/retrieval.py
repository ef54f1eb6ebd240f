"""Exact cosine search over sentence embeddings, which are cached on disk."""

import hashlib
import io
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from icl_engine.choices import DEFAULT_ENCODER
from icl_engine.errors import ArgumentError, ModelError, StorageError
from icl_engine.files import cache_file, write_file
from icl_engine.revisions import Origin
from icl_engine.tasks.demonstrations.encoder import encode_whole, files_digest, origin_of
from icl_engine.tasks.demonstrations.similarity import in_blocks

_MAX_GPU_NEIGHBOURS = 2048  # FAISS's limit
_PROGRESS_FROM = 2000  # texts
# Stored recipes hold the embedding of this text, so the text must never change.
_SIGNED_TEXT = (
    "The parcel arrived late, and I was charged twice. Who won the match in 1966? What a wonderful film!"
)
_LEAST_COSINE = 0.9998  # between two embeddings of that text by one encoder, on any device


class Retriever:
    """`encoder` is a sentence-transformers Hub id or folder. It is loaded on the first cache miss.

    Given the `signature` that a run recorded, it refuses an encoder that has changed since.
    `revision` is a commit of an encoder on the Hub.
    """

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        device: str = "auto",
        caches_queries: bool = True,
        signature: Sequence[float] | None = None,
        revision: str | None = None,
    ) -> None:
        self.encoder, self.revision = str(encoder), revision
        self.device, self.caches_queries, self._unchecked_signature = device, caches_queries, signature
        self.has_embedded = False
        self._last_queries: dict[tuple[str, ...], np.ndarray] = {}
        self._blocks: dict[tuple[bytes, int], list[tuple[int, ...]]] = {}

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Embed the texts as float32 unit vectors [texts, width], from the cache if it has them."""
        self.check_signature()
        vectors = self._cached(texts)
        self.has_embedded = True
        return vectors

    def _cached(self, texts: Sequence[str]) -> np.ndarray:
        if self.digest is None:
            return self._encode(texts)
        key = hashlib.sha256(json.dumps([self.digest, list(texts)]).encode()).hexdigest()
        path = cache_file("embeddings", f"{key}.npy")
        with suppress(OSError, ValueError, EOFError):  # absent or damaged: encode again
            return np.load(path, allow_pickle=False)
        vectors = self._encode(texts)
        np.save(file := io.BytesIO(), vectors)
        write_file(path, file.getvalue())
        return vectors

    def signature(self) -> list[float] | None:
        """Return the embedding of a fixed text, or None if the encoder has not been used.

        It changes with the encoder's weights, and not with how they are saved.
        """
        return [round(x, 5) for x in self.embed([_SIGNED_TEXT])[0].tolist()] if self.has_embedded else None

    def check_signature(self) -> None:
        if (recorded := self._unchecked_signature) is None:
            return
        (current,) = self._encode([_SIGNED_TEXT])
        if len(current) != len(recorded) or current @ np.array(recorded) < _LEAST_COSINE:
            raise ModelError(
                f"the encoder {self.encoder} has changed since the run, and gives other embeddings: "
                "put the earlier one back, or run its command again"
            )
        self._unchecked_signature = None

    @cached_property
    def digest(self) -> str | None:
        """A digest of the encoder's files. If it is None, no embedding is cached."""
        if digest := files_digest(self.encoder, self.revision):
            return digest
        self._model  # noqa: B018 (downloads the weights)
        return files_digest(self.encoder, self.revision)

    @cached_property
    def origin(self) -> Origin:
        return origin_of(self.encoder, self.revision) if self.digest else Origin(self.encoder)

    def unavailable(self, texts: Sequence[str]) -> str | None:
        """Return why the default encoder cannot embed the texts, or None if it can. Any other encoder raises."""
        import torch

        try:
            self.embed(texts)
        except (ModelError, StorageError) as error:
            # Going on without it would make a run's results depend on the free memory.
            if self.encoder != DEFAULT_ENCODER or isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            return str(error)
        return None

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        self.check_signature()
        if self.caches_queries:
            return self.embed(texts)
        if (
            key := tuple(texts)
        ) not in self._last_queries:  # a classifier and its confidence read the same ones
            self._last_queries = {key: self._encode(texts)}
        return self._last_queries[key]

    def _encode(self, texts: Sequence[str]) -> np.ndarray:
        import torch

        from icl_engine.torch_modes import own_modes

        progress = len(texts) >= _PROGRESS_FROM and sys.stderr.isatty()
        try:
            with own_modes():
                vectors = encode_whole(self._model, texts, progress)
        except torch.OutOfMemoryError as error:
            raise ModelError(f"the encoder {self.encoder} ran out of memory") from error
        if not np.isfinite(vectors).all():
            raise ModelError(f"the encoder {self.encoder} gave embeddings that are not finite")
        return vectors

    def nearest(self, candidates: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
        """Return the row numbers of each query's nearest `candidates` as [queries, count], the nearest first."""
        import faiss

        if count > len(candidates):  # FAISS would pad with -1, which reads as the last row
            raise ArgumentError(f"cannot find {count} neighbours among {len(candidates)} examples")
        index: Any = faiss.IndexFlatIP(candidates.shape[1])
        if count <= _MAX_GPU_NEIGHBOURS and faiss.get_num_gpus() and self._gpu is not None:
            index = faiss.index_cpu_to_gpus_list(index, gpus=[self._gpu])
        index.add(candidates)
        return index.search(queries, count)[1]

    def blocks(self, vectors: np.ndarray, size: int) -> list[tuple[int, ...]]:
        """Return `in_blocks` of the vectors, which is worked out once for all the queries to come."""
        if (key := (hashlib.sha256(vectors.tobytes()).digest(), size)) not in self._blocks:
            self._blocks[key] = in_blocks(vectors, size)
        return self._blocks[key]

    @cached_property
    def _gpu(self) -> int | None:
        """The index of the GPU to use, if any. Left to themselves, FAISS and sentence-transformers take the first."""
        from icl_engine.model.backends.backend import choose_device

        return choose_device(self.device).index

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        from icl_engine.torch_modes import settle_vector_math

        settle_vector_math()
        device = None if self.device == "auto" else self.device
        if self._gpu is not None:
            device = f"cuda:{self._gpu}"
        try:
            return SentenceTransformer(self.encoder, device=device, revision=self.revision)
        except Exception as error:  # the Hub client, transformers and torch share no narrower base
            raise ModelError(f"cannot load the encoder {self.encoder}: {error}") from error
