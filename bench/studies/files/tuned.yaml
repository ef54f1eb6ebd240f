version: 1
about: A tuned mask, and the baselines in all three readings.
tasks: [superni-242, superni-274, superni-1447]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
amplify:
  methods: [tuned]
  train: 24
  test: 50
