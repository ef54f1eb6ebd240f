version: 1
about: "Section 5.2: demonstrations against an instruction that lists the labels."
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues, without: [tweet-hate, hate18]}
decompose:
  settings: [zero-shot, di, icl, di+icl]
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  tables:
    - source: Table 9
      measure: accuracy
      columns: &columns [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec, mean]
      percent:
        gpt-3.5-turbo-0613:
          zero-shot: [90.48, 39.44, 46.57, 37.21, 35.54, 58.80, 71.90, 62.90, 47.20, 54.45]
          di: [94.38, 58.43, 80.99, 79.90, 72.57, 66.87, 72.35, 74.53, 62.47, 73.61]
          icl random 5-shot: [94.91, 57.46, 77.18, 79.28, 71.86, 66.58, 68.06, 72.59, 68.56, 72.94]
          di+icl random 5-shot: [95.49, 59.38, 76.41, 79.31, 72.31, 65.10, 68.46, 74.23, 70.20, 73.43]
        gpt-3.5-turbo-instruct:
          zero-shot: [85.55, 38.03, 54.29, 63.11, 57.11, 50.60, 65.20, 65.30, 50.99, 58.91]
          di: [92.78, 52.11, 77.50, 79.84, 76.72, 60.80, 67.70, 84.00, 72.82, 73.81]
          icl random 5-shot: [91.19, 60.56, 78.77, 78.39, 74.84, 62.10, 63.30, 78.02, 72.04, 73.25]
          di+icl random 5-shot: [92.20, 62.81, 79.42, 78.43, 69.85, 61.19, 66.40, 85.10, 74.92, 74.48]
        Mistral-7B-Instruct-v0.2:
          zero-shot: [75.23, 43.66, 62.45, 79.34, 78.19, 65.30, 89.46, 76.40, 6.00, 64.00]
          di: [76.61, 46.48, 74.64, 80.82, 77.94, 63.30, 90.16, 79.60, 67.26, 72.98]
          icl random 5-shot: [78.90, 51.27, 74.73, 83.05, 77.84, 66.88, 83.23, 78.50, 65.08, 73.28]
          di+icl random 5-shot: [80.64, 55.56, 76.79, 87.21, 79.41, 67.00, 88.05, 79.30, 70.65, 76.07]
        Llama-2-13b-chat:
          zero-shot: [82.45, 45.07, 54.87, 63.28, 60.05, null, null, 65.70, 28.00, 57.06]
          di: [87.16, 50.70, 72.20, 60.16, 58.09, null, null, 62.70, 51.40, 63.20]
          icl random 5-shot: [89.43, 66.76, 75.45, 78.16, 75.78, null, null, 75.02, 56.96, 73.94]
          di+icl random 5-shot: [87.20, 62.82, 76.39, 72.30, 76.47, null, null, 73.84, 74.36, 74.77]
    - source: Table 8
      measure: isif
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          zero-shot: [95.07, 80.28, 69.31, 75.09, 88.24, 89.40, 85.30, 70.40, 60.20, 79.34]
          di: [99.81, 100.00, 99.88, 100.00, 100.00, 100.00, 100.00, 97.73, 96.87, 99.37]
          icl random 5-shot: [99.50, 100.00, 99.28, 99.98, 100.00, 99.94, 99.94, 93.96, 90.20, 98.03]
          di+icl random 5-shot: [99.85, 100.00, 100.00, 100.00, 100.00, 100.00, 100.00, 99.70, 96.87, 99.60]
        gpt-3.5-turbo-instruct:
          zero-shot: [91.86, 87.32, 79.42, 83.93, 78.43, 86.70, 87.20, 74.10, 61.00, 81.11]
          di: [98.85, 100.00, 100.00, 99.51, 99.51, 98.40, 99.90, 99.40, 99.20, 99.42]
          icl random 5-shot: [96.58, 99.15, 98.34, 99.51, 99.56, 97.86, 98.08, 91.16, 88.60, 96.54]
          di+icl random 5-shot: [98.56, 99.34, 99.13, 99.84, 99.75, 96.90, 98.90, 98.87, 99.60, 98.99]
        Mistral-7B-Instruct-v0.2:
          zero-shot: [78.21, 85.92, 80.51, 96.72, 97.55, 95.80, 98.90, 85.80, 9.40, 80.98]
          di: [79.82, 78.87, 87.14, 99.67, 97.55, 99.40, 99.50, 97.80, 88.29, 92.01]
          icl random 5-shot: [80.87, 97.18, 97.11, 99.25, 99.66, 99.64, 99.24, 92.12, 86.04, 94.57]
          di+icl random 5-shot: [85.97, 100.00, 97.86, 99.84, 100.00, 99.80, 99.70, 99.04, 99.74, 97.99]
        Llama-2-13b-chat:
          zero-shot: [87.84, 73.24, 70.40, 93.61, 95.59, null, null, 78.80, 34.40, 76.27]
          di: [98.05, 90.14, 91.70, 92.62, 89.71, null, null, 80.30, 65.60, 86.87]
          icl random 5-shot: [95.73, 96.62, 96.46, 99.05, 99.85, null, null, 93.54, 94.76, 96.57]
          di+icl random 5-shot: [98.92, 98.03, 95.74, 98.52, 98.28, null, null, 99.28, 98.96, 98.25]
