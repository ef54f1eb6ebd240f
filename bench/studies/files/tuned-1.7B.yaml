version: 1
about: A tuned mask on the largest model, and the baselines in all three readings.
tasks: [superni-242, superni-274, superni-1447]
models: [HuggingFaceTB/SmolLM2-1.7B-Instruct]
amplify:
  methods: [tuned]
  train: 24
  test: 30
