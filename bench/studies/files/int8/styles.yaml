version: 1
about: Demonstrations whose answers are rewritten in the passive voice or in formal language.
tasks: [samsum, rocstories-ending]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
decompose:
  settings: [icl]
  baseline: icl random 5-shot
  styles: [original, passive, formal]
  rewriter: allenai/OLMo-2-0425-1B-Instruct
  placement: turns
  seeds: [0, 1, 2]
  test: 40
  train: 2000
