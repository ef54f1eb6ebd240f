version: 1
about: "Appendices C and D: the three factors for named entities and aspect sentiment."
tasks: [conll03, wnut17, rest14, laptop14, rest15, rest16]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues}
decompose:
  settings: [zero-shot, icl]
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  note: >-
    Figure 8 is a plot with no printed figures, so none stand beside yours.
