version: 1
about: "Word pairs, a word and its opposite: Todd et al. 2024 (MIT)."
kind: open
instruction: ""  # the demonstrations alone say what the task is
files: {train: word_pairs/antonym.json}
input: {Input: input}
answer: {Output: output}
