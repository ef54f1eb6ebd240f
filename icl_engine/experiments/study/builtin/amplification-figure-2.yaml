version: 1
about: "Figure 2: the mask and few-shot prompting by the number of shots."
tasks: [superni-242, superni-274, superni-1447]
models: [meta-llama/Llama-2-7b-chat-hf]
amplify:
  methods: [final-word]
  shots: [1, 3, 5, 7, 9]
  train: all
  test: all
paper:
  title: In-place Implicit In-context Learning by Neuron Amplification
  note: >-
    Figure 2 is a plot with no printed figures. Those for five shots are Table 1's.
  tables:
    - source: Table 1
      measure: accuracy
      columns: [superni-242, superni-274, superni-1447]
      percent:
        Llama-2-7b-chat:
          zero-shot: [0.1, 0.4, 1.4]
          few-shot k=5: [83.9, 75.8, 89.8]
          final-word k=5: [27.2, 14.2, 43.3]
