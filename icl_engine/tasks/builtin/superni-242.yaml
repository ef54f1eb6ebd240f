version: 1
about: "Super-NaturalInstructions task 242, tweetqa classification: Wang, Mishra et al. 2022."
kind: labels
format: superni
files: {train: superni/task242_tweetqa_classification.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task242_*.jsonl"}
input: input
answer: output
split: halves
