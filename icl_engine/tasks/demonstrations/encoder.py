"""Embedding texts of any length with a sentence-transformers model, and naming that model's weights."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from icl_engine.model.checkpoint.hashes import file_sha256
from icl_engine.revisions import Origin

_WEIGHTS = (".safetensors", ".bin")


def encode_whole(model: Any, texts: Sequence[str], progress: bool) -> np.ndarray:
    """Embed texts as float32 unit vectors [texts, width]. A text too long for the model gets its pieces' mean."""
    pieces = [list(_pieces(model, text)) for text in texts]
    distinct = list(dict.fromkeys(piece for parts in pieces for piece in parts))
    encoded = model.encode(distinct, normalize_embeddings=True, show_progress_bar=progress)
    vectors = dict(zip(distinct, np.asarray(encoded, dtype=np.float32), strict=True))

    def of_pieces(parts: list[str]) -> np.ndarray:
        if len(parts) == 1:
            return vectors[parts[0]]
        total = np.sum([len(piece) * vectors[piece] for piece in parts], axis=0)
        return total / np.linalg.norm(total)

    return np.array(list(map(of_pieces, pieces)), dtype=np.float32)


def _pieces(model: Any, text: str) -> Iterator[str]:
    """Halve the text, between words where it has any, until each piece fits the model."""
    if len(text) < 2 or _fits(model, text):
        yield text
        return
    gap = re.compile(r"\s").search(text, len(text) // 2, len(text) * 3 // 4)
    middle = gap.start() if gap else len(text) // 2
    yield from _pieces(model, text[:middle])
    yield from _pieces(model, text[middle:])


def _fits(model: Any, text: str) -> bool:
    if not isinstance(limit := getattr(model, "max_seq_length", None), int):  # a static embedding has none
        return True
    text = (model.prompts.get(model.default_prompt_name) or "") + text
    if text.isascii() and len(text) < limit - 8:  # a token is a character or more, and few are added
        return True
    return len(model.tokenizer(text, verbose=False)["input_ids"]) <= limit


def files_digest(encoder: str, revision: str | None = None) -> str | None:
    """Return a digest of the encoder's files as they are now, or None if its weights are not on this machine."""
    folder = _folder_of(encoder, revision)
    files = sorted(path for path in folder.rglob("*") if path.is_file()) if folder else []
    if not folder or not (Path(encoder).is_dir() or any(path.suffix in _WEIGHTS for path in files)):
        return None
    digest = hashlib.sha256()
    for path in files:
        digest.update(bytes(path.relative_to(folder)) + file_sha256(path))
    return digest.hexdigest()


def origin_of(encoder: str, revision: str | None = None) -> Origin:
    folder = _folder_of(encoder, revision)
    if Path(encoder).is_dir():
        return Origin(encoder, folder=str(Path(encoder).resolve()))
    return Origin(
        encoder, commit=folder.name if folder else None
    )  # the Hub's cache has a folder for each commit


def _folder_of(encoder: str, revision: str | None) -> Path | None:
    """Return the encoder's own folder, or the Hub cache's folder for a revision, by default the newest."""
    from huggingface_hub import hf_hub_download

    if Path(encoder).is_dir():
        return Path(encoder)
    repository = encoder if "/" in encoder else f"sentence-transformers/{encoder}"
    for name in ("config.json", "modules.json"):  # a static embedding may have only the second
        with suppress(Exception):  # loading the encoder names the cause
            return Path(hf_hub_download(repository, name, revision=revision)).parent
    return None
