version: 1
about: "Reddit TIFU: Kim, Kim and Kim 2019, as task 511 of Super-NaturalInstructions."
kind: generation
instruction: Write a short summary of the forum post.
format: reddit
files: {train: reddit_tifu/train.json, test: reddit_tifu/test.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task511_*.jsonl"}
input: {Text: input}
answer: {Summary: output}
skip: [""]
test_size: 563
metric: rouge-l
