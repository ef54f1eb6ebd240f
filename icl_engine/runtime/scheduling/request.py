"""All that the scheduler knows of one prompt."""

from dataclasses import dataclass, field

from icl_engine.runtime.scheduling.tree import MaskedPrompt


@dataclass(eq=False, slots=True)
class Request:
    index: int  # the prompt's place in the call
    prompt: MaskedPrompt
    noise_offset: int = 0  # where its own random numbers start, if it is sampled
    generated: list[int] = field(default_factory=list)
    # What is computed when it is admitted: the prompt, and after a preemption the tokens generated so far too.
    to_prefill: MaskedPrompt = field(init=False)

    def __post_init__(self) -> None:
        self.to_prefill = self.prompt

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.generated)
