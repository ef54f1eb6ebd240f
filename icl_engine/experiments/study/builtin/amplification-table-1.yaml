version: 1
about: "Table 1: four ways to choose the neurons to amplify, on seven tasks."
tasks: [superni-242, superni-274, superni-403, superni-475, superni-645, superni-1447, mmlu]
models: [meta-llama/Llama-2-7b-chat-hf]
amplify:
  methods: [random-fixed, lape, cgvst, final-word]
  shots: 5
  train: all
  test: all
paper:
  title: In-place Implicit In-context Learning by Neuron Amplification
  tables:
    - source: Table 1
      measure: accuracy
      columns: [superni-242, superni-274, superni-403, superni-475, superni-645, superni-1447, mmlu]
      percent:
        Llama-2-7b-chat:
          zero-shot: [0.1, 0.4, 13.0, 2.0, 0.2, 1.4, 35.2]
          few-shot k=5: [83.9, 75.8, 81.1, 89.0, 83.4, 89.8, 43.6]
          random-fixed k=5: [1.2, 1.2, 13.2, 0.1, 4.5, 0.6, 25.1]
          lape k=5: [23.2, 1.4, 11.3, 40.5, 1.4, 4.9, 35.8]
          cgvst k=5: [0.5, 38.2, 19.0, 13.7, 14.9, 2.8, 34.8]
          final-word k=5: [27.2, 14.2, 8.6, 17.6, 6.4, 43.3, 35.9]
    - source: Table 1
      measure: gain
      columns: [total]
      percent:
        Llama-2-7b-chat:
          zero-shot: [0.0]
          few-shot k=5: [494.2]
          random-fixed k=5: [-6.4]
          lape k=5: [66.1]
          cgvst k=5: [71.6]
          final-word k=5: [100.7]
