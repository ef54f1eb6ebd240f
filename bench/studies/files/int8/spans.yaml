version: 1
about: The three factors for named entities and aspect sentiment.
tasks: [conll03, wnut17, rest14, laptop14]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
decompose:
  settings: [zero-shot, icl]
  placement: turns
  seeds: [0, 1, 2]
  test: 40
  train: 2000
