"""SetFit and LoRA, each trained by its own library on the rows that a tuned mask has.

SetFit is no dependency of the project: `pip install setfit`.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from icl_engine.choices import DEFAULT_ENCODER
from icl_engine.execution.local.session import EngineSession
from icl_engine.methods import tuning
from icl_engine.methods.teaching import training_examples
from icl_engine.methods.training import TrainingSet
from icl_engine.runtime.backward import Target, trees


class LoraSettings(NamedTuple):
    rate: float = 1e-3
    momentum: float = 0.6
    rank: int = 8


class SetFitSettings(NamedTuple):
    rate: float = 2e-4
    steps: int = 60  # -1 is one pass over all the pairs, as is the library's default


class Cost(NamedTuple):
    seconds: float  # of training, with the model already loaded
    bytes: int  # of what was trained, in float32


def train_lora(session: EngineSession, training: TrainingSet, settings: LoraSettings, out: Path) -> Cost:
    """Train adapters on every linear layer, on the very batches of `tuned`, and save them in `out`."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(training.options.seed)
    base = AutoModelForCausalLM.from_pretrained(session.engine.name, dtype=torch.bfloat16)
    config = LoraConfig(r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear")
    model = get_peft_model(base, config)
    weights = [each for each in model.parameters() if each.requires_grad]
    passes = tuning.passes_over(
        training_examples(session, training, training.rows), [], training.options.seed
    )
    batches = [batch for each in passes for batch in each]
    adam = torch.optim.AdamW(weights, settings.rate, (settings.momentum, 0.999), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, len(batches))
    started = time.perf_counter()
    for batch in batches:
        adam.zero_grad()
        _packed_loss(session, model, batch).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adam.step()
        schedule.step()
    cost = Cost(time.perf_counter() - started, 4 * sum(each.numel() for each in weights))
    model.save_pretrained(out)
    return cost


def _packed_loss(session: EngineSession, model: torch.nn.Module, batch: Sequence[Target]) -> torch.Tensor:
    """Return the batch's summed loss. As in the engine, the rows have no padding and share their instruction."""
    losses = []
    for members, tree in trees(session.engine.ops, [target.prompt for target in batch], room=2**40):
        count, read, wanted = len(tree.step.tokens), [], []
        sees = np.zeros((count, count), bool)
        for place, index in enumerate(members):
            path, target = tree.rows_of(place), batch[index]
            sees[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
            read += path[target.predicted - 1].tolist()
            wanted += target.tokens[target.predicted].tolist()
        logits = model(
            torch.tensor(tree.step.tokens).long()[None],
            attention_mask=torch.from_numpy(sees)[None, None],
            position_ids=torch.tensor(tree.step.positions).long()[None],
            logits_to_keep=torch.tensor(read),
            use_cache=False,
        ).logits[0]
        losses.append(
            torch.nn.functional.cross_entropy(logits.float(), torch.tensor(wanted), reduction="sum")
        )
    return torch.stack(losses).sum()


def setfit_logprobs(
    training: TrainingSet, settings: SetFitSettings, texts: Sequence[str]
) -> tuple[np.ndarray, Cost]:
    """Train SetFit on the engine's default encoder, and return its log-probabilities [texts, labels]."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    labels, model = training.task.labels, SetFitModel.from_pretrained(DEFAULT_ENCODER)
    rows = {
        "text": [x.text for x in training.rows],
        "label": [labels.index(x.answers[0]) for x in training.rows],
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            body_learning_rate=settings.rate,
            max_steps=settings.steps,
            seed=training.options.seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        trainer = Trainer(model, arguments, Dataset.from_dict(rows))
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):  # a cache would keep old weights
            trainer.train()
        seconds = time.perf_counter() - started
    shares = np.zeros((len(texts), len(labels)))
    shares[:, model.model_head.classes_] = model.predict_proba(list(texts), as_numpy=True)
    return np.log(shares + 1e-12), Cost(seconds, 4 * sum(x.numel() for x in model.model_body.parameters()))
