version: 1
about: "Section 6 and Appendix F: six ways to choose demonstrations."
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues, without: [tweet-hate, hate18]}
decompose:
  settings: [zero-shot, icl]
  demos: [random, homo-random, hetero-random, retrieval, homo-retrieval, hetero-retrieval]
  encoder: princeton-nlp/sup-simcse-roberta-large  # the paper names SimCSE, and no checkpoint of it
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  tables:
    - source: Table 11
      measure: gain
      columns: &columns [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec, mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [4.43, 18.03, 30.61, 42.07, 36.32, 7.78, -3.84, 16.46, 21.36, 19.25]
          icl homo-random 5-shot: [2.29, 5.63, 19.49, 33.28, 29.17, -6.50, -6.20, 9.90, 36.20, 13.70]
          icl hetero-random 5-shot: [-13.30, 9.86, 8.66, 2.79, -4.66, -37.10, -27.80, 6.40, -20.40, -8.39]
          icl retrieval 5-shot: [3.44, 16.90, 29.60, 40.98, 37.75, 7.00, 3.50, 20.80, 37.60, 21.95]
          icl homo-retrieval 5-shot: [0.34, 4.23, 15.88, 34.26, 36.27, -2.50, -11.80, 33.30, 47.00, 17.44]
          icl hetero-retrieval 5-shot: [-29.82, -16.90, 7.58, 2.62, 0.49, -39.60, -30.60, -25.40, -25.60, -17.47]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [5.64, 22.54, 23.90, 15.28, 15.74, 11.50, -1.90, 12.72, 20.64, 14.01]
          icl homo-random 5-shot: [1.95, 7.04, 14.08, 7.87, 3.43, -4.00, -6.10, 5.50, 24.80, 6.06]
          icl hetero-random 5-shot: [3.90, 5.63, -3.97, 19.02, 25.49, 20.30, 5.50, 13.70, 7.60, 10.80]
          icl retrieval 5-shot: [4.59, 26.76, 22.38, 17.38, 13.48, 11.10, 4.70, 18.20, 31.40, 16.67]
          icl homo-retrieval 5-shot: [4.47, -11.27, 13.36, 9.84, 6.13, 6.70, 4.40, 22.50, 36.60, 10.30]
          icl hetero-retrieval 5-shot: [1.49, 5.63, -3.25, 14.43, 24.02, 10.30, 3.80, -11.10, -4.80, 4.50]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [3.67, 7.61, 12.27, 3.70, -3.63, 1.58, -6.22, 2.10, 59.08, 8.91]
          icl homo-random 5-shot: [1.83, 5.63, 11.55, 8.69, 3.92, 1.60, -5.92, -8.70, 70.40, 9.89]
          icl hetero-random 5-shot: [-8.94, -1.41, -12.64, -12.46, -13.73, -38.10, 0.40, 0.10, 22.60, -7.13]
          icl retrieval 5-shot: [8.14, 16.90, 14.80, 5.74, 3.19, 1.00, -1.20, 10.90, 79.20, 15.41]
          icl homo-retrieval 5-shot: [9.17, 19.72, 14.80, 10.98, 6.37, 17.60, 1.51, 11.30, 83.20, 19.41]
          icl hetero-retrieval 5-shot: [-17.32, -11.27, 12.27, -19.67, -11.27, -53.00, -7.53, -19.00, 14.00, -12.53]
        Llama-2-13b-chat:
          icl random 5-shot: [7.87, 21.69, 20.58, 14.89, 15.74, null, null, 9.32, 28.96, 17.01]
          icl homo-random 5-shot: [1.15, 8.45, 24.19, 18.03, 13.97, null, null, 5.30, 58.00, 18.44]
          icl hetero-random 5-shot: [-2.18, -14.08, -15.16, -7.21, -2.21, null, null, -1.90, -21.80, -9.22]
          icl retrieval 5-shot: [6.54, 2.82, 12.64, 17.87, 18.87, null, null, 17.20, 52.40, 18.33]
          icl homo-retrieval 5-shot: [10.44, 12.68, 22.74, 27.70, 23.28, null, null, 22.80, 70.40, 27.15]
          icl hetero-retrieval 5-shot: [-11.70, -14.08, -12.64, -8.52, -2.21, null, null, -37.10, -20.60, -15.26]
    - source: Table 12
      measure: discrimination
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [0.67, 4.79, 6.86, 9.51, 9.51, -1.28, -16.58, -2.98, -2.32, 0.91]
          icl homo-random 5-shot: [-1.26, 5.63, 4.69, 5.57, 6.13, -12.20, -17.00, -4.90, 9.20, -0.46]
          icl hetero-random 5-shot: [2.06, 8.45, 0.00, 16.07, 11.27, 1.90, 0.60, -7.70, -23.40, 1.03]
          icl retrieval 5-shot: [-0.46, 8.45, 7.22, 12.30, 14.46, 0.30, -8.70, -1.00, 4.80, 4.15]
          icl homo-retrieval 5-shot: [-0.69, 7.04, 0.72, 12.13, 15.93, -3.10, -6.10, 6.20, 12.00, 4.90]
          icl hetero-retrieval 5-shot: [0.46, -18.31, -1.08, 16.07, 13.97, 0.20, 0.60, -31.40, -28.20, -5.30]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [1.08, 6.20, 6.06, 4.23, -2.16, 3.08, -8.60, -2.98, -3.12, 0.42]
          icl homo-random 5-shot: [-0.23, 8.45, 7.94, -1.15, -7.84, -6.20, -11.90, -6.10, 4.80, -1.36]
          icl hetero-random 5-shot: [0.92, 1.41, -1.81, 9.02, 9.31, 13.50, 4.80, -0.20, -4.40, 3.62]
          icl retrieval 5-shot: [0.92, 18.31, 7.58, 6.07, -0.98, 4.90, -3.30, 0.20, 3.20, 4.10]
          icl homo-retrieval 5-shot: [1.03, 12.82, 5.42, 0.16, -3.11, 0.40, -4.00, 3.80, 7.00, 2.61]
          icl hetero-retrieval 5-shot: [-1.03, 1.41, -1.08, 5.08, 6.86, 4.90, 2.80, -20.20, -13.00, -1.58]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [1.06, -1.97, -1.52, 0.62, -5.98, -0.36, -6.84, -3.20, 1.80, -1.82]
          icl homo-random 5-shot: [0.11, 5.63, 2.53, 6.89, 1.47, 3.20, -6.02, -3.50, 2.60, 1.43]
          icl hetero-random 5-shot: [0.57, -2.82, -4.33, -6.89, -13.73, -3.50, 0.20, -2.20, -0.40, -3.68]
          icl retrieval 5-shot: [0.92, 8.45, 0.36, 3.44, 0.74, 3.00, -1.71, 1.30, 2.20, 2.08]
          icl homo-retrieval 5-shot: [1.38, 19.72, 3.25, 8.85, 4.41, 17.00, 1.41, 4.10, 3.20, 7.03]
          icl hetero-retrieval 5-shot: [-0.46, -7.04, -6.14, -13.93, -11.03, -23.00, -7.13, -17.00, -2.20, -9.77]
        Llama-2-13b-chat:
          icl random 5-shot: [-2.68, 5.63, 0.65, 3.61, 3.58, null, null, -2.22, -7.76, 0.12]
          icl homo-random 5-shot: [1.15, 2.82, 4.33, 6.23, -4.17, null, null, -1.40, 1.40, 1.48]
          icl hetero-random 5-shot: [0.23, -18.31, -18.05, -10.16, -5.15, null, null, -4.20, -22.20, -11.12]
          icl retrieval 5-shot: [0.34, -2.82, -2.89, 3.77, 3.68, null, null, 3.00, -0.60, 0.64]
          icl homo-retrieval 5-shot: [3.21, 1.41, 2.17, 12.46, 4.90, null, null, 9.40, 6.20, 5.68]
          icl hetero-retrieval 5-shot: [-6.54, -18.31, -16.25, -11.31, -4.90, null, null, -33.20, -25.00, -16.50]
    - source: Table 13
      measure: new_isif
      columns: *columns
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [4.43, 19.72, 29.96, 24.07, 11.76, 10.54, 14.08, 23.56, 30.00, 18.68]
          icl homo-random 5-shot: [4.13, 12.68, 24.91, 23.93, 11.76, 10.00, 14.30, 18.40, 29.00, 16.57]
          icl hetero-random 5-shot: [-15.94, -23.94, 3.97, -9.67, -33.58, -64.60, -40.20, 21.30, 26.60, -15.12]
          icl retrieval 5-shot: [4.24, 18.31, 29.60, 23.28, 11.76, 10.10, 14.60, 25.60, 34.80, 19.14]
          icl homo-retrieval 5-shot: [1.49, 7.04, 27.08, 23.61, 11.52, 8.60, 14.40, 27.40, 34.20, 17.26]
          icl hetero-retrieval 5-shot: [-31.42, 5.63, 10.83, -9.67, -28.92, -63.70, -41.00, 22.90, 32.60, -11.42]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [4.72, 11.83, 18.92, 15.57, 21.13, 11.16, 10.88, 17.06, 27.60, 15.43]
          icl homo-random 5-shot: [2.75, 2.82, 12.64, 14.26, 19.36, 7.30, 10.40, 14.90, 21.20, 11.74]
          icl hetero-random 5-shot: [2.87, -8.45, -15.16, 14.26, 19.12, 4.30, 0.30, 17.20, 21.80, 6.25]
          icl retrieval 5-shot: [3.67, 9.86, 17.33, 15.57, 21.08, 9.20, 11.40, 20.90, 31.20, 15.58]
          icl homo-retrieval 5-shot: [4.01, -8.45, 14.08, 14.92, 19.61, 9.10, 11.60, 19.20, 29.60, 12.63]
          icl hetero-retrieval 5-shot: [2.52, -28.17, -15.16, 13.93, 19.12, 4.70, 0.40, 19.00, 20.80, 4.13]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [2.66, 11.27, 16.61, 2.52, 4.07, 3.84, 0.34, 6.32, 76.64, 13.81]
          icl homo-random 5-shot: [0.34, 4.23, 9.39, 0.00, 3.19, -11.90, 0.50, -5.00, 68.20, 7.66]
          icl hetero-random 5-shot: [-10.21, 0.00, -3.61, -5.41, 0.49, -37.40, 0.30, 3.20, 57.40, 0.53]
          icl retrieval 5-shot: [7.45, 12.68, 17.33, 2.62, 3.92, -4.10, 0.90, 11.00, 86.20, 15.33]
          icl homo-retrieval 5-shot: [6.88, 1.41, 11.19, 0.98, 2.94, -5.70, 0.30, 7.70, 80.60, 11.81]
          icl hetero-retrieval 5-shot: [-17.32, -16.90, -6.14, -4.43, 0.74, -29.60, -0.10, 2.80, 65.60, -0.59]
        Llama-2-13b-chat:
          icl random 5-shot: [8.65, 23.38, 26.06, 5.44, 4.26, null, null, 14.74, 60.36, 20.41]
          icl homo-random 5-shot: [0.23, 22.54, 24.55, 5.74, 4.41, null, null, 8.30, 61.80, 18.22]
          icl hetero-random 5-shot: [-2.52, 11.27, 9.39, 5.57, 4.17, null, null, 6.80, 56.00, 12.95]
          icl retrieval 5-shot: [6.77, 22.54, 26.35, 5.57, 3.68, null, null, 16.30, 63.00, 20.60]
          icl homo-retrieval 5-shot: [7.22, 19.72, 24.19, 5.74, 3.92, null, null, 13.10, 64.00, 19.70]
          icl hetero-retrieval 5-shot: [-2.06, 15.49, -11.91, 5.57, 3.43, null, null, 7.50, 60.80, 11.26]
    - source: Table 5
      measure: r2r
      columns: [mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [60.40]
          icl retrieval 5-shot: [61.10]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [65.67]
          icl retrieval 5-shot: [65.01]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [71.23]
          icl retrieval 5-shot: [71.80]
        Llama-2-13b-chat:
          icl random 5-shot: [63.77]
          icl retrieval 5-shot: [65.13]
    - source: Table 5
      measure: w2w
      columns: [mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [16.10]
          icl retrieval 5-shot: [13.15]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [15.99]
          icl retrieval 5-shot: [12.72]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [14.64]
          icl retrieval 5-shot: [10.96]
        Llama-2-13b-chat:
          icl random 5-shot: [10.29]
          icl retrieval 5-shot: [10.24]
    - source: Table 5
      measure: w2r
      columns: [mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [13.13]
          icl retrieval 5-shot: [15.66]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [10.34]
          icl retrieval 5-shot: [13.72]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [7.25]
          icl retrieval 5-shot: [10.97]
        Llama-2-13b-chat:
          icl random 5-shot: [12.47]
          icl retrieval 5-shot: [12.47]
    - source: Table 5
      measure: r2w
      columns: [mean]
      percent:
        gpt-3.5-turbo-0613:
          icl random 5-shot: [10.37]
          icl retrieval 5-shot: [10.09]
        gpt-3.5-turbo-instruct:
          icl random 5-shot: [7.96]
          icl retrieval 5-shot: [8.55]
        Mistral-7B-Instruct-v0.2:
          icl random 5-shot: [6.88]
          icl retrieval 5-shot: [6.26]
        Llama-2-13b-chat:
          icl random 5-shot: [13.40]
          icl retrieval 5-shot: [12.16]
