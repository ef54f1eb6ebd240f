"""The session of a remote model. Its responses are paid for, so their keys never change between releases."""

from collections.abc import Iterable
from contextlib import closing

from icl_engine.execution.backlog import Backlog
from icl_engine.execution.progress import Progress
from icl_engine.execution.remote import RemoteModel
from icl_engine.execution.session import Answer, Ask, effective
from icl_engine.execution.store import Store, key_of

CHARACTERS_A_TOKEN = 4  # stands in for the model's tokenizer


class RemoteSession:
    def __init__(self, model: RemoteModel, store: Store, progress: Progress) -> None:
        self.model, self.store, self.progress = model, store, progress
        self.name, self.backend, self.identity = model.name, model.backend, model.identity
        self.folder, self.takes_chats = store.folder, model.api == "chat"

    def prompt_length(self, ask: Ask) -> int:
        texts = [ask.prompt] if isinstance(ask.prompt, str) else [turn["content"] for turn in ask.prompt]
        return -(-sum(map(len, texts)) // CHARACTERS_A_TOKEN)

    def answer(self, asks: Iterable[Ask], stage: str) -> list[Answer]:
        keys: list[str] = []
        with closing(Backlog()) as backlog:
            for ask in asks:
                keys.append(key_of(self.identity, ask.prompt, effective(ask.decoding)))
                # A request that gave no text is asked again by the next run.
                if keys[-1] not in self.store or self.store[keys[-1]][0] is None:
                    backlog.add(keys[-1], effective(ask.decoding), ask.prompt)
            self.progress.stage(stage, len(backlog))
            for decoding, names, prompts in backlog.requests():
                for index, reply in self.model.stream(prompts, decoding):
                    self.store.update({names[index]: list(vars(reply).values())})
                    self.progress.advance(1)
        self.progress.finish()
        return [Answer(*self.store[key]) for key in keys]
