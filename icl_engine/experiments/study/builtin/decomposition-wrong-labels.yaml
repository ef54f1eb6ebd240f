version: 1
about: "Section 5.3: demonstrations with wrong labels."
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues, without: [tweet-hate, hate18]}
decompose:
  settings: [zero-shot, icl, wrong-labels]
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  note: >-
    Table 10a's means for Llama-2 divide seven tasks' figures by nine. They are shown as printed.
  tables:
    - source: Table 10a
      measure: gain
      columns: &columns [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec, mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [4.43, 18.03, 30.61, 42.07, 36.32, 7.78, -3.84, 16.46, 21.36, 19.25]
          wrong-labels random 5-shot: [3.83, 21.97, 29.39, 41.54, 37.40, 5.20, -4.02, 15.20, 12.12, 18.07]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [5.64, 22.54, 23.90, 15.28, 15.74, 11.50, -1.90, 12.72, 20.64, 14.01]
          wrong-labels random 5-shot: [-5.00, 25.92, 23.83, 16.66, 15.69, 9.14, 3.08, 11.62, 11.04, 12.44]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [3.67, 7.61, 12.27, 3.70, -3.63, 1.58, -6.22, 2.10, 59.08, 8.91]
          wrong-labels random 5-shot: [-6.03, 3.66, 8.38, -0.20, -9.41, -2.54, -4.30, -0.90, 46.56, 3.91]
        Llama-2-13b-chat:
          icl random 5-shot: [7.87, 21.69, 20.58, 14.89, 15.74, null, null, 9.32, 28.96, 13.23]
          wrong-labels random 5-shot: [5.92, 19.44, 17.83, 11.90, 15.74, null, null, 7.16, 13.60, 10.18]
    - source: Table 10b
      measure: discrimination
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [0.67, 4.79, 6.86, 9.51, 9.51, -1.28, -16.58, -2.98, -2.32, 0.91]
          wrong-labels random 5-shot: [-0.21, 6.48, 6.50, 9.28, 11.23, -3.60, -15.62, -3.68, -7.04, 0.37]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [1.08, 6.20, 6.06, 4.23, -2.16, 3.08, -8.60, -2.98, -3.12, 0.42]
          wrong-labels random 5-shot: [-9.45, 7.32, 6.14, 5.70, -2.45, 0.62, -3.76, -4.02, -4.96, -0.54]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.06, -1.97, -1.52, 0.62, -5.98, -0.36, -6.84, -3.20, 1.80, -1.82]
          wrong-labels random 5-shot: [-2.06, -5.92, -4.04, -2.43, -12.30, -2.76, -4.30, -3.56, 0.28, -4.12]
        Llama-2-13b-chat:
          icl random 5-shot: [-2.68, 5.63, 0.65, 3.61, 3.58, null, null, -2.22, -7.76, 0.12]
          wrong-labels random 5-shot: [-4.91, 7.61, -1.66, 0.59, 3.82, null, null, -3.14, -10.44, -1.16]
    - source: Table 10c
      measure: new_isif
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [4.43, 19.72, 29.96, 24.07, 11.76, 10.54, 14.08, 23.56, 30.00, 18.68]
          wrong-labels random 5-shot: [4.66, 19.44, 30.69, 24.07, 11.76, 10.48, 9.02, 23.46, 30.84, 18.27]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [4.72, 11.83, 18.92, 15.57, 21.13, 11.16, 10.88, 17.06, 27.60, 15.43]
          wrong-labels random 5-shot: [5.71, 9.01, 19.06, 15.25, 20.83, 11.76, 7.62, 18.28, 20.56, 14.23]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [2.66, 11.27, 16.61, 2.52, 4.07, 3.84, 0.34, 6.32, 76.64, 13.81]
          wrong-labels random 5-shot: [-4.72, 6.20, 14.58, 2.56, 4.31, 1.68, 0.34, 3.34, 72.80, 11.23]
        Llama-2-13b-chat:
          icl random 5-shot: [8.65, 23.38, 26.06, 5.44, 4.26, null, null, 14.74, 60.36, 20.41]
          wrong-labels random 5-shot: [8.74, 23.66, 25.70, 5.28, 4.26, null, null, 14.72, 58.32, 20.10]
