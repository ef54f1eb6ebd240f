version: 1
about: "Appendix B: accuracy by the number of demonstrations."
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models:
  - {model: gpt-3.5-turbo-0613, api_base: "https://api.openai.com/v1", retired: true}
  - {model: gpt-3.5-turbo-instruct, api_base: "https://api.openai.com/v1", api: completions, retired: true}
  - {model: mistralai/Mistral-7B-Instruct-v0.2, placement: user}
  - {model: meta-llama/Llama-2-13b-chat-hf, placement: system-cues, without: [tweet-hate, hate18]}
decompose:
  settings: [zero-shot, icl]
  shots: [1, 3, 5, 7, 10, 15]
  temperature: 1.0
  top_k: 50
paper:
  title: Does In-Context Learning Really Learn? (Long, Wu, Wang and Pan)
  note: >-
    Figure 7 is a plot with no printed figures, so none stand beside yours.
