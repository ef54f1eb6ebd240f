version: 1
about: "Super-NaturalInstructions task 645, summarization: Wang, Mishra et al. 2022."
kind: open
format: superni
files: {train: superni/task645_summarization.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task645_*.jsonl"}
input: input
answer: output
split: halves
