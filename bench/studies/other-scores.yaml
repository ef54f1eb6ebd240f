version: 1
about: The two other scores of the amplification paper, on its whole grid.
tasks: [superni-242, superni-274, superni-1447]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
amplify:
  methods: [cgvst, lape]
  search: race
  reading: free
  train: 24
  test: 50
