"""The engine and other 8-bit runtimes behind one interface, and the error of each beside float32."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from icl_engine.model.step import Indices
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask

LISTED_TOKENS = 200  # a server gives the probabilities of so many
# OpenVINO multiplies in bfloat16 by default where the CPU can, and rounds its inputs to int8 in groups.
OPENVINO_SETTINGS = {
    "default": {},
    "groups of 32": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32},
    "groups of 64": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64},
    "float32 inputs": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
}


class Runtime(Protocol):
    def write(self, prompts: Sequence[Indices], tokens: int) -> list[str]:
        """Decode so many tokens greedily after each prompt, past any end of the turn."""

    def logprobs(self, prompts: Sequence[Indices]) -> Tensor:
        """Return the next token's log-probabilities [prompts, vocab], with NaN for those that are not given."""


def divergences(exact: Tensor, found: Tensor) -> Tensor:
    """Return each row's KL divergence. Tokens that are not given count as one, which can only lower it."""
    exact, found, given = exact.double().exp(), found.double().exp(), ~found.isnan()
    rest = ((exact * ~given).sum(1), (1 - found.nansum(1)).clamp(min=1e-6))
    terms = torch.xlogy(exact, exact / found).nansum(1)
    return terms + torch.xlogy(rest[0], rest[0] / rest[1])


class Ours:
    def __init__(self, engine: Engine, mask: Mask | None = None) -> None:
        self.engine, self.mask = engine, mask

    def write(self, prompts: Sequence[Indices], tokens: int) -> list[str]:
        self.engine.end_tokens, self.engine.end_texts = [], ()
        self.engine.decoder.forget()  # the peers keep no prompt either
        return [each.text for each in self.engine.generate(prompts, tokens, self.mask)]

    def logprobs(self, prompts: Sequence[Indices]) -> Tensor:
        return self.engine.next_token_logits(prompts, self.mask).log_softmax(1)


class Server:
    """The server of llama.cpp or of ik_llama.cpp."""

    def __init__(self, url: str, slots: int, vocab: int) -> None:
        self.address, self.slots, self.vocab = urlsplit(url).netloc, slots, vocab

    def _ask(self, prompts: Sequence[Indices], **settings: Any) -> list[Any]:
        def ask(prompt: Indices) -> Any:
            connection = HTTPConnection(self.address)
            body = {"prompt": prompt.tolist(), "temperature": 0, "top_k": 1, "cache_prompt": False} | settings
            connection.request("POST", "/v1/completions", json.dumps(body))
            return json.load(connection.getresponse())

        with ThreadPoolExecutor(self.slots) as pool:
            return list(pool.map(ask, prompts))

    def write(self, prompts: Sequence[Indices], tokens: int) -> list[str]:
        answers = self._ask(prompts, max_tokens=tokens, ignore_eos=True)
        if any(each["usage"]["completion_tokens"] != tokens for each in answers):
            raise ValueError(f"the server did not write {tokens} tokens")
        return [each["choices"][0]["text"] for each in answers]

    def logprobs(self, prompts: Sequence[Indices]) -> Tensor:
        found = torch.full((len(prompts), self.vocab), torch.nan)
        answers = self._ask(prompts, max_tokens=1, n_probs=LISTED_TOKENS, cache_prompt=True)
        for row, each in zip(found, answers, strict=True):
            # A token that is only a part of a character comes with no probabilities.
            for step in (each["choices"][0]["logprobs"] or {}).get("content", [])[:1]:
                for token in step["top_logprobs"]:
                    row[token["id"]] = token["logprob"]
        return found


@contextmanager
def server(gguf: Path, slots: int, longest: int, vocab: int, fork: str | None = None) -> Iterator[Server]:
    """Serve a file with llama.cpp, or with the server of ik_llama.cpp that `fork` names, which repacks the weights."""
    from llama_cpp import serve

    flags = f"-np {slots} -c {slots * longest} -t {torch.get_num_threads()} -fa on --cache-ram 0"
    with serve(gguf, *flags.split(), "-rtr" if fork else "-kvu", binary=fork) as url:
        yield Server(url, slots, vocab)


class Servers:
    """A server with one slot, which is the faster for one row and for long prompts, and one for several short ones."""

    def __init__(self, single: Server, batching: Server, longest: int) -> None:
        self.single, self.batching, self.longest, self.logprobs = single, batching, longest, single.logprobs

    def write(self, prompts: Sequence[Indices], tokens: int) -> list[str]:
        is_batch = len(prompts) > 1 and max(map(len, prompts)) + tokens <= self.longest
        return (self.batching if is_batch else self.single).write(prompts, tokens)


class OpenVino:
    """A folder from `optimum-cli export openvino --weight-format int8`."""

    def __init__(self, folder: Path, settings: str, engine: Engine) -> None:
        import openvino_genai

        self.folder, self.decode = folder, engine.tokenizer.decode
        self.settings = OPENVINO_SETTINGS[settings] | {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 512, False
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", self.settings)

    def write(self, prompts: Sequence[Indices], tokens: int) -> list[str]:
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        ids = [openvino.Tensor(each[None].astype(np.int64)) for each in prompts]
        return [
            self.decode(each.m_generation_ids[0]) for each in self.pipeline.generate(ids, [config] * len(ids))
        ]

    def logprobs(self, prompts: Sequence[Indices]) -> Tensor:
        import openvino

        request = openvino.compile_model(
            self.folder / "openvino_model.xml", "CPU", self.settings
        ).create_infer_request()
        rows = []
        for ids in (each[None].astype(np.int64) for each in prompts):
            request.reset_state()
            given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
            logits = request.infer(given | {"position_ids": np.arange(ids.size)[None]})["logits"]
            rows.append(torch.tensor(logits[0, -1]))
        return torch.stack(rows).log_softmax(1)
