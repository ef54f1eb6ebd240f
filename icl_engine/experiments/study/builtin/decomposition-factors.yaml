version: 1
about: "Section 5.1: what five random demonstrations add, by label space, format and discrimination."
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues, without: [tweet-hate, hate18]}
decompose:
  settings: [zero-shot, icl]
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  note: >-
    Table 7's means for Llama-2 divide seven tasks' figures by nine. They are shown as printed.
  tables:
    - source: Table 6
      measure: discrimination
      columns: &columns [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec, mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [0.67, 4.79, 6.86, 9.51, 9.51, -1.28, -16.58, -2.98, -2.32, 0.91]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [1.08, 6.20, 6.06, 4.23, -2.16, 3.08, -8.60, -2.98, -3.12, 0.42]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.06, -1.97, -1.52, 0.62, -5.98, -0.36, -6.84, -3.20, 1.80, -1.82]
        Llama-2-13b-chat: {icl random 5-shot: [-2.68, 5.63, 0.65, 3.61, 3.58, null, null, -2.22, -7.76, 0.12]}
    - source: Table 6
      measure: label_space
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [2.16, 3.38, 13.29, 14.23, 5.44, 6.36, 2.54, 10.14, 21.28, 8.76]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [3.19, 3.66, 8.07, 2.03, 3.97, 5.12, 3.50, 7.20, 19.76, 6.28]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.24, 5.07, 9.46, 1.28, 1.03, 0.28, -0.06, 2.70, 57.00, 8.67]
        Llama-2-13b-chat: {icl random 5-shot: [6.17, 9.14, 8.81, 2.85, 2.21, null, null, 10.94, 35.52, 10.81]}
    - source: Table 6
      measure: format
      columns: *columns
      percent:
        gpt-3.5-turbo-0613: {icl random 5-shot: [1.56, 5.63, 9.68, 5.44, 3.68, 2.28, 8.24, 9.16, 1.64, 5.26]}
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [1.26, 4.23, 7.22, 8.72, 13.09, 2.90, 2.84, 7.16, 1.88, 5.48]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.54, 1.69, 3.54, 0.72, 2.11, 2.02, 0.10, 2.14, 0.80, 1.63]
        Llama-2-13b-chat: {icl random 5-shot: [0.89, 3.10, 11.12, 1.48, 1.47, null, null, 0.56, 1.00, 2.80]}
    - source: Table 7
      measure: w2r
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [1.79, 15.09, 15.01, 31.24, 29.83, 7.47, 2.77, 2.44, 12.51, 13.13]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [3.45, 20.92, 18.28, 13.41, 12.62, 9.80, 3.69, 4.40, 6.52, 10.34]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.43, 4.67, 4.98, 10.31, 6.76, 9.15, 1.98, 2.69, 23.29, 7.25]
        Llama-2-13b-chat:
          icl random 5-shot: [2.66, 25.29, 10.89, 18.42, 19.53, null, null, 2.80, 7.72, 9.70]
    - source: Table 7
      measure: r2w
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [1.04, 3.86, 3.88, 17.03, 17.39, 8.43, 19.95, 6.52, 15.25, 10.37]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [2.12, 8.82, 7.29, 8.02, 11.42, 5.70, 13.32, 6.69, 8.27, 7.96]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [0.19, 4.00, 5.90, 9.22, 13.31, 9.86, 8.37, 6.02, 5.02, 6.88]
        Llama-2-13b-chat:
          icl random 5-shot: [1.65, 16.09, 9.82, 14.26, 15.84, null, null, 5.61, 30.52, 10.42]
    - source: Table 7
      measure: r2r
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [94.20, 45.26, 63.69, 38.50, 32.89, 57.34, 64.19, 82.90, 64.65, 60.40]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [91.50, 34.97, 62.05, 66.88, 61.46, 52.66, 61.48, 82.21, 77.79, 65.67]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [96.56, 47.00, 71.77, 73.05, 66.97, 58.25, 82.08, 83.31, 62.10, 71.23]
        Llama-2-13b-chat:
          icl random 5-shot: [92.48, 42.91, 67.88, 58.20, 55.65, null, null, 77.99, 51.27, 49.60]
    - source: Table 7
      measure: w2w
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [2.97, 35.79, 17.42, 13.22, 19.89, 26.76, 13.09, 8.13, 7.59, 16.10]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [2.94, 35.29, 12.37, 11.30, 14.50, 31.84, 21.51, 6.69, 7.43, 15.99]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.82, 44.33, 17.34, 7.41, 12.96, 22.74, 7.57, 7.98, 9.59, 14.64]
        Llama-2-13b-chat:
          icl random 5-shot: [3.22, 15.71, 11.42, 9.12, 8.48, null, null, 13.60, 10.49, 8.00]
