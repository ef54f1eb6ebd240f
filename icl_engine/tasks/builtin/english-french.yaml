version: 1
about: "Word pairs, an English word and its French: Todd et al. 2024 (MIT)."
kind: open
instruction: ""  # the demonstrations alone say what the task is
files: {train: word_pairs/english-french.json}
input: {Input: input}
answer: {Output: output}
