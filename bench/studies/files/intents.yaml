version: 1
about: A tuned mask on 77 intents, with three labelled rows an intent.
tasks: [banking77]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
amplify:
  methods: [tuned]
  train: 231
  reading: free
