"""A backend's check of itself, in Triton's interpreter, with kernels that are broken on purpose."""

import importlib.util
import json
import multiprocessing
import os
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from checkpoints import load_reference, make_checkpoint
from devices import error, interpreted_in, sized, targets
from families import make_family
from gradients import gain_gradient
from oracle import random_gains, random_tokens, reference_logits, reference_tokens

import icl_engine as icl
from icl_engine.errors import Notice
from icl_engine.model.backends import tiled_attention
from icl_engine.model.backends.cuda import CudaOps
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.config import Rope
from icl_engine.model.step import indices
from icl_engine.model.transformer import Transformer
from icl_engine.runtime import graphs
from icl_engine.runtime import targets as gradients
from icl_engine.runtime.checks import cases, comparison, self_check, verdict
from icl_engine.runtime.checks.comparison import check_kernel
from icl_engine.runtime.checks.inputs import sample_config

pytestmark = pytest.mark.filterwarnings("ignore::icl_engine.errors.Notice")
interpreter = pytest.mark.parametrize("target", [("cpu", "float16")], indirect=True)
ABSENT = {"update_variance"}  # the interpreter cannot run CUDA's
LAYER = {"head_norm": "each-head", "rope": Rope((1.0,) * 4), "window": 80, "score_cap": 30.0}

# The kernel that is checked, the function that is edited, and the edit.
DROPPED_MASK = "swiglu.apply_gains", "if table is not None:", "if False:"
WRONG_ATTENTION = "attention.attention_kernel", "weighted / total[:, None]", "weighted"
WRONG_BACKWARD = "attention_backward.key_gradient_kernel", "reads & in_window(", "in_window("
BREAKS = {
    "a dropped mask": ("swiglu", *DROPPED_MASK),
    "one mask for all rows": ("swiglu", "swiglu.apply_gains", "line[:, None] *", "0 * line[:, None] *"),
    "a dropped mask, fused": ("fused_swiglu", "fused_swiglu.fused_swiglu_kernel", "up, table,", "up, None,"),
    "a dropped mask, backward": (
        *("swiglu_backward", "swiglu_backward.swiglu_backward_kernel"),
        *("incoming, table,", "incoming, None,"),
    ),
    "the last neuron unwritten": (
        "swiglu",
        "swiglu.swiglu_kernel",
        "(neuron < NEURONS)",
        "(neuron < NEURONS - 1)",
    ),
    "the last input left out": (
        "fused_swiglu",
        "fused_swiglu.fused_swiglu_kernel",
        "HIDDEN - start",
        "HIDDEN - start - 1",
    ),
    "no epsilon": ("add_norm", "add_norm.add_norm_kernel", " + EPS)", ")"),
    "a gradient overwritten": (
        "norm_backward",
        "norm_backward.norm_backward_kernel",
        "earlier + through",
        "through",
    ),
    "the keys not normed": (
        "norm_heads",
        "norm_heads.norm_heads_kernel",
        "program_id(1) < 2",
        "program_id(1) < 1",
    ),
    "a norm's mean left out": (
        *("norm_heads_backward", "norm_heads_backward.norm_heads_backward_kernel"),
        *("scaled - unit *", "scaled - 0 *"),
    ),
    "rows taken for slots": ("rope_store", "rope_store.rope_store_kernel", "tl.load(slots + row)", "row"),
    "a window off by one": ("attention", "spans.in_window", "distance < window", "distance < window - 1"),
    "a sibling's keys read": (
        "attention",
        "attention.walk",
        "visible &= row[:, None] < _pick",
        "row[:, None] < _pick",
    ),
    "a long prefix cut short": ("attention", "attention.walk", "- BLOCK_KEYS + 1,", "- 2 * BLOCK_KEYS + 1,"),
    "no cap": ("attention", "attention.scores_of", "if CAP is not None:", "if False:"),
    "every row reads a key, backward": ("attention_backward", *WRONG_BACKWARD),
}


@pytest.fixture
def edit(monkeypatch, tmp_path):
    """Gives a function that puts an edited copy of a Triton function in the place of the real one."""

    def edited(place, old, new):
        name, function = place.split(".")
        user = import_module(f"icl_engine.kernels.{name}")
        source = Path(import_module(getattr(user, function).fn.__module__).__file__).read_text()
        assert old in source
        (path := tmp_path / f"broken_{function}.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(user, function, getattr(module, function))

    return edited


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("small"), num_hidden_layers=2, num_key_value_heads=1)


@pytest.fixture
def checked(monkeypatch):
    """The kernels that are checked, in turn. Each agrees, with nothing run."""
    names = []

    def agreeing(kernel, *_):
        names.append(kernel)
        return comparison.KernelCheck(kernel, "agrees", 0.0, 1.0)

    monkeypatch.setattr(self_check, "check_kernel", agreeing)
    return names


def fallbacks(folder):
    return {
        name: cause for name, cause in icl.Engine(Checkpoint(folder)).fallbacks.items() if name not in ABSENT
    }


@interpreted_in("float16")
def test_every_kernel_that_is_right_agrees_with_room_to_spare(target, monkeypatch):
    if not target.on_gpu:  # the interpreter is slow
        monkeypatch.setattr(cases, "ROWS", cases.ROWS[:4])
        monkeypatch.setattr(cases, "TREES", cases.TREES[:3])
    ops = target.ops(sample_config(sized(heads=2, kv_heads=1, **LAYER)))
    checks = [check_kernel(kernel, ops, target.dtype) for kernel in ops.kernel_names()]
    assert [
        check for check in checks if check.outcome != "agrees" or check.error > 0.6 * check.tolerance
    ] == []
    assert len(checks) == 12


@interpreter
@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_kernel_disagrees(target, edit, name):
    kernel, *change = BREAKS[name]
    edit(*change)
    check = check_kernel(kernel, target.ops(sample_config(sized(heads=2, kv_heads=1, **LAYER))), target.dtype)
    assert check.outcome == "disagrees", check
    # It would show in bfloat16 too, which the interpreter cannot run.
    assert check.error is None or check.error > 8 * check.tolerance, check


def test_one_wrong_value_in_a_7b_layer_shows_in_bfloat16():
    right = torch.randn(77, 14336, generator=torch.Generator().manual_seed(0))
    wrong, tolerance = right.bfloat16(), comparison.TOLERANCES[torch.bfloat16]
    assert comparison.distance(wrong, right) < tolerance / 4
    wrong[76, -1] += 0.3
    assert comparison.distance(wrong, right) > tolerance


def stale_inputs(monkeypatch):
    """As a graph would behave that had captured its first step's values in place of their addresses."""
    fill = graphs.Inputs.fill
    monkeypatch.setattr(
        graphs.Inputs, "fill", lambda inputs, step: inputs.columns.any() or fill(inputs, step)
    )


def no_compiling(monkeypatch):
    def refuse(*_):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr("icl_engine.model.backends.cuda.rope_store", refuse)


@pytest.mark.parametrize("target", [("cpu", "float32")], indirect=True)
@pytest.mark.parametrize(
    ("fault", "kernel", "cause"),
    [
        (DROPPED_MASK, "swiglu", "differs from the reference"),
        (WRONG_ATTENTION, "attention", "differs"),
        (WRONG_BACKWARD, "attention_backward", "differs"),
        (stale_inputs, "graphs", "differs"),
        (no_compiling, "rope_store", "does not compile or run (RuntimeError: PassManager::run failed)"),
    ],
    ids=["mask", "attention", "backward", "graph", "compiling"],
)
def test_an_engine_with_a_broken_kernel_is_right_and_says_so(
    target, with_card, edit, monkeypatch, folder, fault, kernel, cause
):
    with_card()
    fault(monkeypatch) if callable(fault) else edit(*fault)
    with pytest.warns(Notice) as said:
        engine = icl.Engine.load(folder)
    assert engine.backend == "cuda" and set(engine.fallbacks) - ABSENT == {kernel}
    assert cause in engine.fallbacks[kernel]
    assert sum(f"the kernel {kernel}: " in str(each.message) for each in said) == 1
    assert isinstance(engine.decoder, graphs.GraphDecoder) == (kernel not in ("attention", "graphs"))

    reference, gains, prompt = load_reference(folder), random_gains(engine.config), random_tokens(5)
    engine.end_tokens, mask = [], icl.Mask(gains)
    found = engine.next_token_logits([prompt], mask)
    assert error(found, reference_logits(reference, [prompt], gains)) < target.model_tolerance
    assert error(found, reference_logits(reference, [prompt])) > 0.1
    assert engine.generate([prompt], 3, mask)[0].token_ids == reference_tokens(reference, prompt, 3, gains)
    pairs = [(prompt, [3, 4]), ([*prompt[:2], 9, 8], [3])]
    found = gradients.gain_gradient(engine, [gradients.Target(*map(indices, pair)) for pair in pairs], gains)[
        1
    ]
    assert error(-found, gain_gradient(reference, pairs, gains)) < 2 * target.model_tolerance


@pytest.mark.parametrize("target", [("cpu", "float16")], indirect=True)
def test_every_kernel_can_be_replaced(target, with_card, monkeypatch, tmp_path):
    with_card("cuda", "float16")
    failing = comparison.KernelCheck
    monkeypatch.setattr(self_check, "check_kernel", lambda kernel, *_: failing(kernel, "fails", cause="no"))
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", None)  # any launch would raise
    monkeypatch.setattr(CudaOps, "_can_time", lambda _: True)
    reference = load_reference(make_family(tmp_path / "model", "qwen3"))
    engine, prompt = icl.Engine.load(tmp_path / "model"), random_tokens(9)
    gains = random_gains(engine.config)
    found = engine.next_token_logits([prompt], icl.Mask(gains))
    assert error(found, reference_logits(reference, [prompt], gains)) < target.model_tolerance
    found = gradients.gain_gradient(engine, [gradients.Target(indices(prompt), indices([8]))], gains)[1]
    assert error(-found, gain_gradient(reference, [(prompt, [8])], gains)) < 2 * target.model_tolerance
    assert {"fused_attention", "fused_attention_backward", "fused_swiglu"} < set(engine.fallbacks)


def test_pytorchs_fused_attention_is_checked_too(with_card, monkeypatch, folder):
    with_card("torch", "float16")
    assert fallbacks(folder) == {}
    monkeypatch.setattr(verdict, "driver_version", lambda: "580.2")
    fused = tiled_attention.functional.scaled_dot_product_attention
    unmasked = type("functional", (), {"pad": tiled_attention.functional.pad})
    unmasked.scaled_dot_product_attention = lambda *given, scale: fused(*given[:3], scale=scale)
    monkeypatch.setattr(tiled_attention, "functional", unmasked)
    engine, prompts = icl.Engine.load(folder), [random_tokens(9), random_tokens(4, 1)]
    assert set(engine.fallbacks) == {"fused_attention", "fused_attention_backward"}
    assert error(engine.next_token_logits(prompts), reference_logits(load_reference(folder), prompts)) < 0.01


def test_the_check_comes_before_the_weights_and_leaves_the_callers_random_numbers(
    with_card, monkeypatch, folder
):
    with_card("torch", "float32")
    monkeypatch.setattr(Checkpoint, "tensor", None)
    state = torch.get_rng_state()
    assert fallbacks(folder) == {} and torch.get_rng_state().equal(state)
    assert len(list(Path(os.environ["XDG_CACHE_HOME"]).rglob("checks/*.json"))) == 1


def test_a_verdict_is_remembered_by_all_that_decides_it(with_card, checked, monkeypatch, folder, tmp_path):
    def is_checked(model=folder):
        checked.clear()
        fallbacks(model)
        return bool(checked)

    with_card()
    assert is_checked() and not is_checked()
    assert not is_checked(make_checkpoint(tmp_path / "deeper", seed=1, num_key_value_heads=1))
    assert is_checked(make_checkpoint(tmp_path / "wider", intermediate_size=107, num_key_value_heads=1))
    for change in (
        lambda: with_card(card="L4"),
        lambda: with_card(dtype="float16"),
        lambda: monkeypatch.setattr(verdict, "driver_version", lambda: "590.0"),
        lambda: monkeypatch.setattr(verdict, "triton_version", lambda: "4.0"),
        lambda: monkeypatch.setattr(torch, "__version__", "3.0"),
        lambda: monkeypatch.setattr(verdict, "package_digest", lambda _: "edited"),
        lambda: monkeypatch.setattr(verdict, "build_digest", lambda: "built again"),
    ):
        change()
        assert is_checked() and not is_checked()
    monkeypatch.setattr(verdict, "driver_version", lambda: None)
    assert is_checked() and is_checked()


@interpreter
def test_a_disagreement_is_remembered(target, with_card, edit, monkeypatch, folder):
    with_card()
    monkeypatch.setattr(CudaOps, "kernel_names", lambda _: iter(["swiglu"]))
    edit(*DROPPED_MASK)
    first = fallbacks(folder)
    monkeypatch.setattr(self_check, "check_kernel", None)
    assert fallbacks(folder) == first and list(first) == ["swiglu"]


@pytest.mark.parametrize("content", ["", "[]", '{"checks": [{"kernel": "swiglu"}], "crashes": {}}', "\0\xff"])
def test_a_damaged_verdict_is_made_again(with_card, checked, folder, content):
    with_card()
    fallbacks(folder)
    (path,), count = Path(os.environ["XDG_CACHE_HOME"]).rglob("checks/*.json"), len(checked)
    path.write_text(content)
    assert fallbacks(folder) == {} and len(checked) == 2 * count
    assert len(json.loads(path.read_text())["checks"]) == count


def test_a_cache_that_cannot_be_written_means_a_check_each_time(
    with_card, checked, monkeypatch, folder, tmp_path
):
    with_card()
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert fallbacks(folder) == fallbacks(folder) == {} and checked.count("attention") == 2
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", Mock(side_effect=RuntimeError("Could not determine home directory.")))
    assert fallbacks(folder) == {} and checked.count("attention") == 3


@pytest.mark.parametrize(
    ("stop", "outcome"),
    [
        (KeyboardInterrupt(), pytest.raises(KeyboardInterrupt)),
        (torch.OutOfMemoryError(), pytest.raises(icl.Error, match="out of memory")),
        (
            RuntimeError("Triton Error [CUDA]: out of memory"),
            pytest.raises(icl.Error, match="ran out of memory"),
        ),
        (OSError("No space left on device"), nullcontext()),
    ],
)
def test_a_passing_trouble_is_not_held_against_a_kernel(with_card, monkeypatch, folder, stop, outcome):
    def stopped(*_):
        raise stop

    with_card("torch")
    with monkeypatch.context() as patch:
        patch.setattr(tiled_attention.TiledAttention, "forward", stopped)
        for _ in range(3):
            with outcome:
                assert "No space left" in fallbacks(folder)["fused_attention"]
    assert fallbacks(folder) == {}


@pytest.mark.parametrize(("crashes", "replaced"), [(1, []), (2, ["attention"])])
def test_a_kernel_whose_check_keeps_ending_the_process_is_replaced(
    with_card, checked, folder, crashes, replaced
):
    def crash():
        agreeing = self_check.check_kernel
        self_check.check_kernel = lambda kernel, *_: (
            os._exit(9) if kernel == "attention" else agreeing(kernel)
        )
        fallbacks(folder)

    with_card()
    for _ in range(crashes):
        child = multiprocessing.get_context("fork").Process(target=crash)
        child.start()
        child.join()
        assert child.exitcode == 9
    assert list(fallbacks(folder)) == replaced
    assert "add_norm" not in checked  # what a process finished is kept


def test_a_kernel_that_leaves_the_card_unusable_is_named_and_then_replaced(
    with_card, checked, monkeypatch, folder
):
    def illegal_access(_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with_card()
    with monkeypatch.context() as patch:
        patch.setattr(CudaOps, "kernel_names", lambda _: iter(["rope_store", "attention"]))
        patch.setattr(self_check, "check_kernel", check_kernel)
        patch.setattr("icl_engine.model.backends.cuda.rope_store", lambda *_: None)
        for module in (comparison, self_check):
            patch.setattr(module, "wait_for", illegal_access)
        patch.setattr(Transformer, "__init__", None)
        with pytest.raises(
            icl.Error, match=r"rope_store left the GPU unusable.*illegal memory access.*Start again"
        ):
            icl.Engine.load(folder)
    assert list(fallbacks(folder)) == ["rope_store"]


@pytest.mark.parametrize("target", targets("float32", "float16", "bfloat16", interpreted=()), indirect=True)
@pytest.mark.parametrize("backend", ["cuda", "torch"])
def test_on_a_card_nothing_is_replaced(target, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    reference, prompts = load_reference(make_checkpoint(tmp_path / "model", head_dim=16)), [random_tokens(40)]
    engine = icl.Engine.load(tmp_path / "model", target.device, target.dtype, backend=backend)
    assert engine.fallbacks == {}
    assert (
        error(engine.next_token_logits(prompts), reference_logits(reference, prompts))
        < target.model_tolerance
    )
