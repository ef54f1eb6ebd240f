version: 1
about: "Word pairs, a noun and its plural: Todd et al. 2024 (MIT)."
kind: open
instruction: ""  # the demonstrations alone say what the task is
files: {train: word_pairs/singular-plural.json}
input: {Input: input}
answer: {Output: output}
