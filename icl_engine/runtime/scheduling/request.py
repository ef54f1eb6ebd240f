"""All that the scheduler knows of one prompt."""

from icl_engine.runtime.scheduling.tree import MaskedPrompt


class Request:
    def __init__(self, index: int, prompt: MaskedPrompt, noise_offset: int = 0) -> None:
        self.index = index  # the prompt's place in the call
        self.prompt = prompt
        self.noise_offset = noise_offset  # where its own random numbers start, if it is sampled
        self.generated: list[int] = []
        # What is computed when it is admitted: the prompt, and after a preemption the tokens generated so far too.
        self.to_prefill = prompt

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.generated)
