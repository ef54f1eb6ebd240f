version: 1
about: "Word pairs, a verb and its past tense: Todd et al. 2024 (MIT)."
kind: open
instruction: ""  # the demonstrations alone say what the task is
files: {train: word_pairs/present-past.json}
input: {Input: input}
answer: {Output: output}
