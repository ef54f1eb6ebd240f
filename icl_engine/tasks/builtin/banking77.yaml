version: 1
about: "BANKING77, 77 intents of a bank's customers: Casanueva et al. 2020 (CC BY 4.0)."
kind: labels
instruction: Name the intent of the bank customer's message.
files: {train: banking77/train.csv, test: banking77/test.csv, delimiter: ","}
hub: {path: legacy-datasets/banking77, test: test, answer: label}
input: {Message: text}
answer: {Intent: category}
