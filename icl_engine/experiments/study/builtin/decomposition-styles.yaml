version: 1
about: "Section 7: generation, with the demonstrations' answers rewritten in three styles."
tasks: [reddit, samsum, rocstories, rocstories-ending]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues}
decompose:
  settings: [zero-shot, icl]
  styles: [original, active, formal, passive]
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  note: >-
    Here each model rewrites its own demonstrations. The paper had ChatGPT's rewrites, corrected by people.
  tables:
    - source: Table 1
      measure: accuracy
      columns: [reddit, samsum, rocstories, rocstories-ending]
      percent:
        gpt-3.5-turbo-0613:
          zero-shot: [13.68, 25.50, 4.92, 4.70]
          icl random 5-shot: [16.33, 28.81, 7.73, 8.34]
          icl random 5-shot active: [16.20, 27.96, 7.68, 7.45]
          icl random 5-shot formal: [15.67, 26.74, 6.93, 6.64]
          icl random 5-shot passive: [16.27, 27.98, 7.35, 7.08]
        gpt-3.5-turbo-instruct:
          zero-shot: [14.68, 26.40, 4.46, 4.35]
          icl random 5-shot: [19.60, 32.29, 7.89, 6.90]
          icl random 5-shot active: [18.11, 30.12, 8.61, 6.53]
          icl random 5-shot formal: [18.04, 27.57, 7.85, 6.24]
          icl random 5-shot passive: [18.85, 29.83, 7.29, 6.90]
        Mistral-7B-Instruct-v0.2:
          zero-shot: [11.87, 22.68, 6.28, 4.10]
          icl random 5-shot: [18.02, 30.12, 7.97, 6.87]
          icl random 5-shot active: [18.85, 29.79, 8.24, 6.83]
          icl random 5-shot formal: [17.89, 27.53, 8.27, 6.45]
          icl random 5-shot passive: [13.30, 28.01, 7.72, 6.55]
        Llama-2-13b-chat:
          zero-shot: [12.83, 24.97, 7.74, 3.97]
          icl random 5-shot: [15.00, 28.89, 9.23, 4.36]
          icl random 5-shot active: [14.13, 28.76, 9.20, 4.21]
          icl random 5-shot formal: [14.19, 27.97, 8.23, 4.19]
          icl random 5-shot passive: [13.29, 28.38, 8.88, 4.35]
