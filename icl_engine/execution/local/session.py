"""The session of an engine, which computes here or on Ray."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, cached_property, partial
from typing import Any

from torch import Tensor

from icl_engine.digests import build_digest, code_version
from icl_engine.errors import PromptError
from icl_engine.execution.backlog import Backlog, Outputs
from icl_engine.execution.labels import LabelTokens
from icl_engine.execution.local.answering import complete
from icl_engine.execution.local.ranking import PROBABILITY_ERROR
from icl_engine.execution.local.reusing import ReusedTokens, check_reuse
from icl_engine.execution.partials import StateFiles, drop_on_worker, fold_on_worker
from icl_engine.execution.progress import Progress
from icl_engine.execution.ray.workers import Workers
from icl_engine.execution.session import Answer, Ask, effective
from icl_engine.execution.store import Store, key_of
from icl_engine.model.backends.backend import ROUNDINGS, Backend
from icl_engine.model.backends.cores import cpu_name
from icl_engine.model.step import Indices, indices
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.edits import edits_by_prompt
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.runner import Fold, Job, Runner, State
from icl_engine.runtime.scheduling.tree import Branches, MaskedPrompt
from icl_engine.tokenizer.plain import gap_after
from icl_engine.tokenizer.prompt_tokens import check_pair

JOB_ROWS, JOB_ROWS_ON_GPU = 12288, 131072  # a job of so many tokens takes some seconds
_DROPPED = (
    "Unlikely labels were not scored to their ends. The two best are exact, and each label's recorded probability is "
    f"within {PROBABILITY_ERROR} of the true one."
)


def _last_line(prompt: str) -> str:
    return prompt[prompt.rstrip("\n").rfind("\n") + 1 :]


class EngineSession(Runner):
    is_paid = False

    def __init__(
        self, engine: Engine, store: Store, progress: Progress, workers: Workers | None = None
    ) -> None:
        super().__init__(engine)
        self.store, self.progress, self.workers, self.name = store, progress, workers, engine.name
        self.revision, self.commit = engine.checkpoint.revision, engine.checkpoint.commit
        self.folder, self._code = store.folder, (code_version(), build_digest())
        self.on_gpu = workers.device == "cuda" if workers else self.on_gpu
        self._label_tokens, self._dropped_labels = cache(partial(LabelTokens.of, engine)), False

    @property
    def takes_chats(self) -> bool:
        return self.engine.tokenizer.has_template

    def _checked_backend(self) -> Backend:
        return (self.workers or self.engine).checked_backend()

    @property
    def backend(self) -> str:
        return self._checked_backend().name

    @property
    def processor(self) -> str | None:
        """The name of the GPU or the CPU that computes. That of another machine's CPU is not known."""
        if card := self._checked_backend().card:
            return card.name
        return None if self.workers and not self.workers.are_on_this_machine else cpu_name()

    @property
    def notes(self) -> Sequence[str]:
        return [*self._checked_backend().notes, *[_DROPPED] * self._dropped_labels]

    @cached_property
    def identity(self) -> dict[str, Any]:
        backend = self._checked_backend()
        identity = {"digest": self.engine.checkpoint.digest, **backend.identity}
        if options := self.engine.tokenizer.template_options:
            identity["template_options"] = options
        if backend.name != "cpu-native" or not (rounding := ROUNDINGS.get(backend.dtype)):
            return identity
        return identity | {
            rounding.key: self.workers.agreed(rounding) if self.workers else rounding.applies()
        }

    def _key(self, *parts: Any) -> str:
        return key_of(self._code, self.identity, *parts)

    def stage(self, name: str, work: int) -> None:
        self.progress.stage(name, work)

    def _execute(self, jobs: Iterable[Job]) -> Iterator[Any]:
        return self.workers.execute(jobs) if self.workers else (job(self.engine) for job in jobs)

    def ask(self, job: Job) -> Any:
        (result,) = self._execute([job])
        return result

    def map(self, jobs: Sequence[Job]) -> Iterator[Any]:
        keys = [self._key(job.function, job.arguments) for job in jobs]
        missing = [key not in self.store for key in keys]
        results = self._execute([job for job, needed in zip(jobs, missing, strict=True) if needed])
        for job, key, needed in zip(jobs, keys, missing, strict=True):
            if needed:
                self.store.update({key: next(results)})
            self.progress.advance(job.work)
            yield self.store.get(key)

    def fold(self, fold: Fold) -> list[State]:
        """Run a fold. Each layer's result is stored by itself, so a later run may group the layers otherwise."""
        key = self._key(fold.finish, [(step.function, step.arguments) for step in fold.steps])
        keys = [key_of(key, layer) for layer in range(self.engine.config.layers)]
        missing = [layer for layer, each in enumerate(keys) if each not in self.store]
        self.progress.advance(fold.work * (len(keys) - len(missing)))
        state_files = StateFiles(self.folder, key, self.progress)
        while missing:
            if self.workers:
                groups = self._fold_on(self.workers, fold, missing, key)
            else:
                groups = iter([fold.run(self.engine, missing, state_files)])
            for results in groups:
                self.store.update({keys[layer]: result for layer, result in results.items()})
                missing = [layer for layer in missing if layer not in results]
            if self.workers and not missing:
                list(self.workers.execute_one_each([Job(drop_on_worker, (key,))] * self.workers.count()))
        state_files.drop()
        return [self.store.get(each) for each in keys]

    def _fold_on(
        self, workers: Workers, fold: Fold, missing: Sequence[int], key: str
    ) -> Iterator[dict[int, State]]:
        """Divide the layers among the workers. A layer always goes to the same one, which may have saved its state."""
        shares: list[list[int]] = [[] for _ in range(workers.count())]
        for layer in missing:
            shares[layer * len(shares) // self.engine.config.layers].append(layer)
        jobs = [Job(fold_on_worker, (fold, share, key if self.folder else None)) for share in shares]
        for results in workers.execute_one_each(jobs):
            self.progress.advance(fold.work * len(results))
            yield results

    def _labels(self, ask: Ask) -> LabelTokens:
        if not isinstance(prompt := ask.prompt, str) or not ask.labels:
            return self._label_tokens(ask.labels, None)
        return self._label_tokens(ask.labels, _last_line(prompt), gap_after(prompt))

    def _continuation(self, ask: Ask) -> Indices:
        tokenizer, prompt, text = self.engine.tokenizer, ask.prompt, ask.continuation
        if text and isinstance(prompt, str):
            return indices(tokenizer.encode_after(_last_line(prompt), gap_after(prompt) + text))
        return indices(tokenizer.encode_reply(text) if text else ())

    def _tokens(self, ask: Ask) -> Indices:
        engine = self.engine
        try:
            prompt = engine.tokenizer.encode_data(ask.prompt) if isinstance(ask.prompt, str) else ask.prompt
            tokens = engine.tokens_of(prompt)
            following = len(self._continuation(ask)) or self._labels(ask).longest
            check_pair(len(tokens), following, engine.config.context)
            return tokens
        except PromptError as error:
            raise PromptError(f"{ask.name}: {error}") from error

    def _outputs(self, ask: Ask, prompt: MaskedPrompt) -> Outputs:
        labels, rankings, is_long = self._labels(ask), ask.rankings, self.engine.config.is_long
        # Under LongRoPE a label that makes its prompt long has other likelihoods than its own first tokens have.
        if rankings and is_long(len(prompt.tokens)) != is_long(len(prompt.tokens) + labels.longest):
            rankings = ()
        self._dropped_labels |= bool(rankings)
        return Outputs(effective(ask.decoding), labels, rankings, bool(prompt.reused), bool(ask.continuation))

    def check_reuse(self) -> None:
        check_reuse(self.engine)

    def tokens_in(self, answer: str) -> int:
        return self.engine.tokenizer.count(answer)

    def prompt_length(self, ask: Ask) -> int:
        return len(self._tokens(ask)) + len(self._continuation(ask))

    def requests_for(self, ask: Ask) -> int:
        return 1

    def answer(self, asks: Iterable[Ask], stage: str) -> list[Answer]:
        """Send all the asks to the engine together, so that prefixes are shared and a repeated ask runs once."""
        keys: list[str] = []
        rows: dict[Mask | None, int] = {}
        gains: list[Tensor | None] = []
        mask_keys: list[str] = []
        reused_tokens = ReusedTokens(self.engine)
        with closing(Backlog()) as backlog:
            for ask in asks:
                given = ask.intervention
                mask, patches = (given, None) if isinstance(given, Mask | None) else (None, given)
                if mask not in rows:
                    rows[mask] = len(gains)
                    gains.append(self.engine.gains_of(mask))
                    mask_keys.append(key_of(gains[-1]))
                row, tokens = rows[mask], self._tokens(ask)
                edits = edits_by_prompt([patches], self.engine.config, [len(tokens)])[0] if patches else ()
                reused = tuple(reused_tokens.within(tokens, ask.reuse)) if ask.reuse else ()
                branch = Branches.of([self._continuation(ask)]) if ask.continuation else None
                outputs = self._outputs(ask, prompt := MaskedPrompt(row, tokens, branch, edits, reused))
                keys.append(
                    self._key(tokens, mask_keys[row], patches, reused, outputs, branch and branch.predicted)
                )
                if keys[-1] not in self.store:
                    backlog.add(keys[-1], outputs, prompt)
            self._complete(backlog, gains, stage)
        return [Answer(*self.store.get(key)) for key in keys]

    def _complete(self, backlog: Backlog, gains: Sequence[Tensor | None], stage: str) -> None:
        most_rows, sent = JOB_ROWS_ON_GPU if self.on_gpu else JOB_ROWS, deque[tuple[list[str], int]]()

        def work(outputs: Outputs, batch: list[MaskedPrompt]) -> int:
            own = sum(len(b.tokens) - b.shared(a) for a, b in zip([None, *batch], batch, strict=False))
            return own + sum(4 + outputs.labels.rows + prompt.branch_rows for prompt in batch)

        def jobs() -> Iterator[Job]:
            for outputs, keys, batch in backlog.batches(most_rows):
                sent.append((keys, work(outputs, batch)))
                yield Job(complete, (batch, gains, outputs))

        self.stage(stage, sum(work(outputs, batch) for outputs, _, batch in backlog.batches(most_rows)))
        for results in self._execute(jobs()):
            keys, done = sent.popleft()
            self.store.update(dict(zip(keys, results, strict=True)))
            self.progress.advance(done)
        self.progress.finish()
