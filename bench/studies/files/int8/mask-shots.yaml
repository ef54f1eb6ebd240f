version: 1
about: The amplification paper's method with one demonstration and with nine.
tasks: [superni-242, superni-274, superni-1447]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
amplify:
  methods: [final-word]
  shots: [1, 9]
  ps: [0.05, 0.1, 0.25, 0.5]
  alphas: [1.1, 1.3, 1.7, 2.5]
  search: race
  screen: false
  reading: free
  train: 24
  test: 100
