version: 1
about: Task and function vectors beside masks and 5-shot prompts, on word pairs with no instruction.
tasks: [antonym, country-capital, english-french, present-past, singular-plural]
models: [HuggingFaceTB/SmolLM2-135M]
amplify:
  methods: [task-vector, function-vector, final-word, attribution, tuned]
  seeds: [0, 1, 2]
  placement: plain
  train: 48
  test: 100
