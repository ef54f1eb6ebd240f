"""Whole models of random weights: scoring on a 24 GB card, and each kind of work beside transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gpu_workloads
import numpy as np
import torch
from checkpoints import hooked
from devices import error
from gpu_timing import Machine, Row, require, require_close
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import icl_engine as icl
from icl_engine.model.shapes import RandomCheckpoint

CARD_BYTES = 23 * 2**30  # what a 24 GiB card leaves to torch
P, ALPHA, BATCH = 0.25, 1.7, 32
NEAR_TIE = 0.25  # between two logits, whose spread is 1 with these weights


@contextmanager
def random_engine(machine: Machine, shape: str) -> Iterator[icl.Engine]:
    """Give an engine whose token 7 is the word `w7`. One token in four ends the turn, so responses are short."""
    checkpoint = RandomCheckpoint(shape, machine.config(shape), machine.target.device)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(checkpoint.config.vocab)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w1 {{ m.content }} w2 w3 {% endfor %}"
    with TemporaryDirectory() as folder:
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
        checkpoint.tokenizer_folder = Path(folder)
        checkpoint.end_tokens = list(range(0, checkpoint.config.vocab, 4))
        engine = machine.target.engine(checkpoint)
        with engine.computing():  # loads the weights
            machine.decoders.add(engine.decoder)
        yield engine


def words(tokens: Any) -> str:
    return " ".join(f"w{token}" for token in tokens)


def scoring(machine: Machine, shape: str) -> Iterator[Row]:
    """Time the `final-word` scores, with the rest of a larger card filled up."""
    count, shared, own = (2, 2, 1) if machine.rehearse else (50, 900, 100)
    with random_engine(machine, shape) as engine:
        draw = partial(np.random.default_rng(0).integers, 4, engine.config.vocab)
        shown = words(draw(shared))
        chats = [[{"role": "user", "content": f"{shown} {words(draw(own))}"}] for _ in range(count)]
        ballast = torch.empty(0)
        if not machine.rehearse:
            torch.cuda.empty_cache()
            spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - CARD_BYTES
            ballast = torch.empty(max(spare, 0), dtype=torch.uint8, device=engine.device)
            torch.cuda.reset_peak_memory_stats()
        seconds = machine.seconds(partial(icl.neuron_scores, engine, chats))
        peak = 0 if machine.rehearse else torch.cuda.max_memory_allocated() - ballast.nbytes
    details = {"prompts": count, "tokens": shared + own + 3, "seconds": {"engine": [seconds]}}
    yield machine.row("scoring on a 24 GB card: peak GiB", peak / 2**30, "<", 24, details)


def against_transformers(machine: Machine, shape: str) -> Iterator[Row]:
    with random_engine(machine, shape) as engine, torch.no_grad():
        with engine.device:
            peer = AutoModelForCausalLM.from_config(
                machine.source_config(shape), dtype=engine.ops.dtype
            ).eval()
        for name, weight in peer.named_parameters():
            weight.copy_(engine.checkpoint.tensor(name, *weight.shape))
        scores = icl.neuron_scores(engine, [], "random")
        mask = icl.Mask.top(scores, P, ALPHA)
        with hooked(peer, mask.gains.to(engine.device, engine.ops.dtype)):
            yield prefill(machine, engine, peer, mask)
            yield grid_cell(machine, engine, peer, scores)
        for measure in (gpu_workloads.likelihoods, gpu_workloads.patches, gpu_workloads.tuned):
            yield measure(machine, engine, peer)


def prefill(machine: Machine, engine: icl.Engine, peer: Any, mask: icl.Mask) -> Row:
    config, (count, length) = engine.config, (2, 3) if machine.rehearse else (32, 512)
    tokens = np.random.default_rng(0).integers(config.vocab, size=(count, length))
    tokens[:, 0] = np.arange(count)  # so that nothing is shared
    prompts, batch = tokens.tolist(), torch.from_numpy(tokens).to(engine.device)
    runs = {
        "engine": partial(engine.next_token_logits, prompts, mask),
        "transformers": lambda: peer(batch, use_cache=False, logits_to_keep=1).logits[:, 0].float().cpu(),
    }
    expected = runs["transformers"]()
    distance = require_close("the logits", runs["engine"](), expected, machine.target.model_tolerance)
    require(error(engine.next_token_logits(prompts), expected) > 2 * distance, "the mask makes no difference")

    seconds, details = machine.time(runs)
    # The weight products that the engine makes. Attention is not counted, nor the last layer's skipped rows.
    last_qkv = config.hidden * config.qkv_width
    each_row = (config.layers - 1) * config.layer_weights + last_qkv
    each_output = config.layer_weights - last_qkv + config.hidden * config.vocab
    flops = 2 * count * (length * each_row + each_output)
    details |= {"prompts": count, "tokens": length, "errors": {"logits": distance}}
    return machine.row(
        "prefill: share of the matrix rate", flops / seconds["engine"] / machine.flops, ">=", 0.65, details
    )


def peer_responses(
    peer: Any, prompts: list[list[int]], ends: list[int], most: int, margins: Any = None
) -> list[str]:
    """Decode greedily, in padded batches sorted by length. `margins` gets each response's closest call."""
    responses, ending = [], set(ends)
    for first in range(0, len(prompts), BATCH):
        batch = prompts[first : first + BATCH]
        padded = torch.tensor([[-1] * (len(batch[-1]) - len(p)) + p for p in batch], device=peer.device)
        output = peer.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=most,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
            return_dict_in_generate=True,
            output_logits=margins is not None,
        )
        for row, tokens in enumerate(output.sequences[:, padded.shape[1] :].tolist()):
            length = next((i for i, token in enumerate(tokens) if token in ending), len(tokens))
            responses.append(words(tokens[:length]))
            if margins is not None:
                best = torch.stack([step[row] for step in output.logits[: length + 1]]).topk(2).values
                margins.append((best[:, 0] - best[:, 1]).min().item())
    return responses


def grid_cell(machine: Machine, engine: icl.Engine, peer: Any, scores: torch.Tensor) -> Row:
    """Every other prompt has transformers' response as its answer, and the rest have none that can be given."""
    count, shared, own, most = (4, 2, (1, 3), 2) if machine.rehearse else (256, 64, (16, 49), 20)
    generator = np.random.default_rng(0)
    draw = partial(generator.integers, engine.config.vocab)
    instruction, margins = draw(size=shared).tolist(), []
    prompts = [instruction + draw(size=size).tolist() for size in sorted(generator.integers(*own, count))]
    respond = partial(peer_responses, peer, prompts, engine.end_tokens, most)
    responses = respond(margins)
    answers = [response if response and i % 2 else "never" for i, response in enumerate(responses)]

    def right(alpha: float) -> int:
        grid = icl.grid_search(engine, prompts, answers, scores, [P], [alpha], "full", max_new_tokens=most)
        return round(grid.cells[0].accuracy * count)

    # Random weights give many near ties, at which rounding may lead the two apart.
    hits = [margin for margin, answer in zip(margins, answers, strict=True) if answer != "never"]
    found, clear = right(ALPHA), sum(margin > NEAR_TIE for margin in hits)
    counts = {"engine": found, "transformers": len(hits), "transformers with no near tie": clear}
    require(max(clear, len(hits) / 3, 1) <= found <= len(hits), f"the right answers differ: {counts}")
    require(machine.rehearse or right(1.0) < found, "the mask makes no difference")

    seconds, details = machine.time({"engine": partial(right, ALPHA), "transformers": respond})
    details |= {"prompts": count, "right": counts}
    speed_up = seconds["transformers"] / seconds["engine"]
    return machine.row("grid cell: speed over transformers with hooks", speed_up, ">=", 10, details)
