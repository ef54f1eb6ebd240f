"""Exact cosine search over sentence embeddings, which are cached on disk."""

import hashlib
import io
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from icl_engine.choices import DEFAULT_ENCODER
from icl_engine.errors import ArgumentError, ModelError, StorageError
from icl_engine.files import cache_file, write_file

_MAX_GPU_NEIGHBOURS = 2048  # FAISS's limit
_PROGRESS_FROM = 2000  # texts


class Retriever:
    """`encoder` is a sentence-transformers Hub id or folder. It is loaded on the first cache miss."""

    def __init__(
        self, encoder: str = DEFAULT_ENCODER, device: str = "auto", caches_queries: bool = True
    ) -> None:
        self.encoder = str(encoder)
        self.device, self.caches_queries = device, caches_queries

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors, float32 [texts, width]."""
        path = self._cache_file(texts)
        with suppress(OSError, ValueError, EOFError):  # absent or damaged: encode again
            return np.load(path, allow_pickle=False)
        vectors = self._encode(texts)
        np.save(file := io.BytesIO(), vectors)
        write_file(path, file.getvalue())
        return vectors

    def unavailable(self, texts: Sequence[str]) -> str | None:
        """Why the default encoder cannot embed the texts, if so. One that the user chose raises instead."""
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
        return self.embed(texts) if self.caches_queries else self._encode(texts)

    def _encode(self, texts: Sequence[str]) -> np.ndarray:
        import torch

        from icl_engine.torch_modes import own_modes

        progress = len(texts) >= _PROGRESS_FROM and sys.stderr.isatty()
        try:
            with own_modes():
                encoded = self._model.encode(
                    list(texts), normalize_embeddings=True, show_progress_bar=progress
                )
        except torch.OutOfMemoryError as error:
            raise ModelError(f"the encoder {self.encoder} ran out of memory") from error
        vectors = np.asarray(encoded, dtype=np.float32)
        if not np.isfinite(vectors).all():
            raise ModelError(f"the encoder {self.encoder} gave embeddings that are not finite")
        return vectors

    def nearest(self, candidates: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
        """Row numbers of `candidates`, [queries, count], the most similar first."""
        import faiss

        if count > len(candidates):  # FAISS would pad with -1, which reads as the last row
            raise ArgumentError(f"cannot find {count} neighbours among {len(candidates)} examples")
        index: Any = faiss.IndexFlatIP(candidates.shape[1])
        if count <= _MAX_GPU_NEIGHBOURS and faiss.get_num_gpus() and self._gpu is not None:
            index = faiss.index_cpu_to_gpus_list(index, gpus=[self._gpu])
        index.add(candidates)
        return index.search(queries, count)[1]

    @cached_property
    def _gpu(self) -> int | None:
        """Its number. Left to themselves, FAISS and sentence-transformers take the first."""
        from icl_engine.model.backends import choose_device

        return choose_device(self.device).index

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        from icl_engine.vector_math import settle_vector_math

        settle_vector_math()
        device = None if self.device == "auto" else self.device
        if self._gpu is not None:
            device = f"cuda:{self._gpu}"
        try:
            return SentenceTransformer(self.encoder, device=device)
        except Exception as error:  # the Hub client, transformers and torch share no narrower base
            raise ModelError(f"cannot load the encoder {self.encoder}: {error}") from error

    def _cache_file(self, texts: Sequence[str]) -> Path:
        # A folder may be trained further under the same name.
        folder = Path(self.encoder).resolve()
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        key = hashlib.sha256(json.dumps([self.encoder, stamps, list(texts)]).encode()).hexdigest()
        return cache_file("embeddings", f"{key}.npy")
