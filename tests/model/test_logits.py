"""The whole forward pass against transformers with hooks."""

import shutil
import subprocess
import sys

import pytest
import torch
from checkpoints import SMOL, load_reference, make_checkpoint
from oracle import branching_prompts, distance, edit_json, random_gains, reference_logits
from safetensors.torch import load_file, save_file

import icl_engine as icl

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "grouped": {},
    "one-kv-head": {"num_key_value_heads": 1},
    "ungrouped": {"num_key_value_heads": 6},
    "one-layer": {"num_hidden_layers": 1},
    "tied": {"tie_word_embeddings": True},
    "head-dim": {"head_dim": 22},
    "eps": {"rms_norm_eps": 0.1},
    "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "linear": {"rope_parameters": LINEAR | {"rope_theta": 500.0}},
    "llama3": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "window": {"model_type": "mistral", "sliding_window": 9, "head_dim": 16},
    "shards": {"shard_size": "60KB"},
    "bfloat16": {"dtype": torch.bfloat16, "tie_word_embeddings": True},
    "float16": {"dtype": torch.float16},
}
PROMPTS = branching_prompts()


def check_logits(folder):
    reference = load_reference(folder)
    engines = [icl.Engine.load(folder, "cpu", backend=backend) for backend in ("auto", "reference")]
    assert [engine.backend for engine in engines] == ["cpu-native", "reference"]
    gains = random_gains(engines[0].config)
    plain, masked = reference_logits(reference, PROMPTS), reference_logits(reference, PROMPTS, gains)
    assert distance(plain, masked) > 0.1
    for engine in engines:
        assert distance(engine.next_token_logits(PROMPTS), plain) < 1e-3
        assert distance(engine.next_token_logits(PROMPTS, icl.Mask(gains)), masked) < 1e-3
    return plain


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant(tmp_path, variant):
    make_checkpoint(tmp_path, **VARIANTS[variant])
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (variant == "shards")
    check_logits(tmp_path)


@pytest.mark.parametrize(
    ("new", "old"),
    [({"rope_type": "default"}, None), (LINEAR, {"type": "linear", "factor": 4.0}), (LLAMA3, LLAMA3)],
    ids=["default", "linear", "llama3"],
)
def test_old_and_new_configs_agree(tiny, tiny_engine, tmp_path, new, old):
    config = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    edit_json(config, rope_parameters=new | {"rope_theta": 500.0})
    expected = icl.Engine.load(config.parent, "cpu").next_token_logits(PROMPTS)
    edit_json(config, "rope_parameters", "head_dim", rope_theta=500.0, rope_scaling=old)
    assert distance(check_logits(config.parent), expected) < 1e-3
    assert distance(tiny_engine.next_token_logits(PROMPTS), expected) > 0.1


def test_a_window_off_by_one_would_be_seen(tmp_path):
    nine = check_logits(make_checkpoint(tmp_path, "mistral", sliding_window=9))
    edit_json(tmp_path / "config.json", sliding_window=10)
    assert distance(check_logits(tmp_path), nine) > 0.1


def test_a_llama_has_no_window(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", sliding_window=9)
    check_logits(tmp_path / "model")


def test_a_stored_head_outweighs_a_tied_config(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", tie_word_embeddings=True)
    check_logits(tmp_path / "model")


def test_tied_weights_stored_under_the_heads_name(tmp_path):
    path = make_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {
        name.replace("model.embed_tokens", "lm_head"): t.clone() for name, t in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})
    check_logits(tmp_path)


def test_mixed_dtypes_in_one_file(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    dtypes = {"q_proj": torch.bfloat16, "k_proj": torch.float16, "gate_proj": torch.bfloat16}
    tensors = {n: t.to(dtypes.get(n.split(".")[-2], t.dtype), copy=True) for n, t in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    check_logits(path.parent)


@pytest.mark.parametrize("backend", ["cpu-native", "torch", "reference"])
def test_bfloat16_is_as_close_as_in_transformers(tiny, tiny_reference, backend):
    engine = icl.Engine.load(tiny, "cpu", "bfloat16", backend=backend)
    gains = random_gains(engine.config)
    exact = reference_logits(tiny_reference, PROMPTS, gains)
    rounded = reference_logits(load_reference(tiny).bfloat16(), PROMPTS, gains.bfloat16())
    found = engine.next_token_logits(PROMPTS, icl.Mask(gains))
    assert found.dtype == torch.float32
    limit = 2 * distance(rounded, exact)
    assert distance(found, exact) < limit < distance(engine.next_token_logits(PROMPTS), exact)


def test_smollm2(smol_engine, smol_reference):
    texts = ["A dull film.", "A dull film, but a fine cast.", "Très bien! " * 30]
    prompts = [*([{"role": "user", "content": text}] for text in texts), "The capital of France is"]
    ids = [tokens.tolist() for tokens in smol_engine.tokenise(prompts)]
    mask = icl.Mask.top(random_gains(smol_engine.config), 0.25, 1.7)
    plain, masked = smol_engine.next_token_logits(prompts * 2, [None] * 4 + [mask] * 4).chunk(2)
    assert distance(plain, reference_logits(smol_reference, ids)) < 1e-3
    assert distance(masked, reference_logits(smol_reference, ids, mask.gains)) < 1e-3
    assert distance(plain, masked) > 0.1


PEAK = """
import re, sys, pathlib, icl_engine as icl
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
icl.Engine.load(sys.argv[1], "cpu").next_token_logits([[1, 2]])
before = peak()
engine = icl.Engine.load(sys.argv[2], "cpu")
engine.next_token_logits([[1, 2]])
print((peak() - before) / sum(shard.stat().st_size for shard in engine.checkpoint.shards))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_weights_are_held_once(tiny):
    assert 0.8 < float(subprocess.check_output([sys.executable, "-c", PEAK, tiny, SMOL])) < 1.4
