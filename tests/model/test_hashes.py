"""A model's hashes are remembered between starts, and never outlive its files."""

import hashlib
import json
import os
import shutil
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from oracle import edit_json
from safetensors.torch import load_file, save_file
from xxhash import xxh3_128

from icl_engine.model.checkpoint import hashes
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.checkpoint.shards import Stored


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Small files are remembered too, and all were written a minute ago."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashes, "LEAST_BYTES", 0)
    monkeypatch.setattr(hashes, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 60 * 10**9))
    return tmp_path / "cache"


@pytest.fixture
def folder(tiny, tmp_path, cache):
    return shutil.copytree(tiny, tmp_path / "model")


def both(folder):
    checkpoint = Checkpoint(folder)
    return checkpoint.digest, checkpoint.fingerprint


def by_definition(folder):
    files = [folder / "model.safetensors", *sorted(Checkpoint(folder).side_files, key=lambda x: x.name)]
    digest = hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in files))
    weights = [
        x.bfloat16().view(torch.int16).numpy().tobytes() for _, x in sorted(load_file(files[0]).items())
    ]
    return digest.hexdigest(), xxh3_128(b"".join(weights)).hexdigest()


def change_in_place(path):
    """Change a file's content, and keep its size, its inode and its modification time."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\0\0\x80\x42")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_later_start_reads_no_weight(folder, monkeypatch):
    expected = by_definition(folder)
    assert both(folder) == expected
    monkeypatch.setattr(hashlib, "file_digest", MagicMock(side_effect=AssertionError))
    monkeypatch.setattr(Stored, "read", MagicMock(side_effect=AssertionError))
    assert both(folder) == expected


def test_a_changed_weight_is_noticed(folder):
    before = both(folder)
    change_in_place(folder / "model.safetensors")
    assert both(folder) == by_definition(folder) and not set(before) & set(both(folder))


def test_an_adapters_weights_and_settings_count(folder):
    module = "base_model.model.model.layers.0.mlp.up_proj"
    parts = {f"{module}.lora_A.weight": torch.ones(2, 72), f"{module}.lora_B.weight": torch.ones(106, 2)}
    seen = [Checkpoint(folder).fingerprint]
    save_file(parts, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    seen.append(Checkpoint(folder).fingerprint)
    edit_json(folder / "adapter_config.json", lora_alpha=4)
    seen.append(Checkpoint(folder).fingerprint)
    change_in_place(folder / "adapter_model.safetensors")
    assert len({*seen, Checkpoint(folder).fingerprint}) == 4


def test_a_file_that_may_change_again_within_a_tick_is_not_remembered(folder, cache):
    path = folder / "model.safetensors"
    hashes.time.time_ns = lambda: path.stat().st_ctime_ns + 2 * 10**9
    assert hashes.file_sha256(path) == hashlib.sha256(path.read_bytes()).digest()
    assert not cache.exists()


def test_nor_is_one_that_changes_while_it_is_read(folder, cache):
    path = folder / "model.safetensors"
    assert hashes.remembered_hash("kind", [path], lambda: change_in_place(path) or "torn") == "torn"
    assert not cache.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda _: "[]",
        lambda _: "{}",
        lambda text: json.dumps(json.loads(text) | {"hash": "00" * 16}),
    ],
)
def test_a_damaged_cache_is_made_again(folder, cache, damage):
    expected, entries = both(folder), {path: path.read_text() for path in cache.rglob("*.json")}
    for path, text in entries.items():
        path.write_text(damage(text))
    assert entries and both(folder) == expected
    assert {path: path.read_text() for path in entries} == entries


def test_a_cache_that_cannot_be_written_stops_nothing(folder, cache):
    cache.write_text("not a folder")
    assert both(folder) == by_definition(folder)
