version: 1
about: "Word pairs, a country and its capital: Todd et al. 2024 (MIT)."
kind: open
instruction: ""  # the demonstrations alone say what the task is
files: {train: word_pairs/country-capital.json}
input: {Input: input}
answer: {Output: output}
