"""Models whose responses a test writes."""

import icl_engine as icl
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.remote.replies import Reply
from icl_engine.execution.session import Answer


class Scripted(icl.RemoteModel):
    """Keeps its prompts, and answers each with `script(text)`, where `text` is the messages joined.

    With `cuts`, a character is a token.
    """

    def __init__(self, script=lambda _: "yes", name="scripted", api="chat", cuts=False):
        super().__init__(name, "http://127.0.0.1/v1", api)
        self.script, self.cuts, self.prompts = script, cuts, []

    def stream(self, prompts, decoding):
        for index, prompt in enumerate(prompts):
            self.prompts.append(
                prompt if isinstance(prompt, str) else "\n\n".join(m["content"] for m in prompt)
            )
            text = self.script(self.prompts[-1])
            if self.cuts and len(text) > decoding.max_new_tokens:
                yield index, Reply(text[: decoding.max_new_tokens], "length", 1, 1)
            else:
                yield index, Reply(text, "stop", 1, 1)


def script_engines(monkeypatch, script):
    """Every engine's session answers with `script(ask)`, cut at the ask's limit, which is its likeliest label too.

    Gives the asks by stage.
    """
    asked = {}

    def answer(session, asks, stage):
        tokenizer, answers = session.engine.tokenizer, []
        for ask in asks:
            asked.setdefault(stage, []).append(ask)
            tokens, limit = tokenizer.encode_text(script(ask)), ask.decoding.max_new_tokens
            ending = "length" if len(tokens) >= limit else "stop"
            logprobs = [0.0 if label == script(ask) else -1.0 for label in ask.labels]
            answers.append(Answer(tokenizer.decode(tokens[:limit]), ending, 1, 1, label_logprobs=logprobs))
        return answers

    monkeypatch.setattr(EngineSession, "answer", answer)
    return asked


def numbered_task(labels, train, test, **fields):
    """Row `i` has the text `row i.` and the label `labels[i % len(labels)]`."""
    rows = tuple(icl.Example(f"row {i}.", labels[i % len(labels)]) for i in range(train + test))
    return icl.Task("rows", "labels", tuple(labels), rows[:train], rows[train:], "it is a film", **fields)


def gold(task, prompt):
    """The label of the last row that a prompt names."""
    return task.labels[int(str(prompt).rpartition("row ")[2].partition(".")[0]) % len(task.labels)]
