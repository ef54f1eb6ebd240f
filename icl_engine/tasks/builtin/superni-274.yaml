version: 1
about: "Super-NaturalInstructions task 274, overruling legal classification: Wang, Mishra et al. 2022."
kind: labels
format: superni
files: {train: superni/task274_overruling_legal_classification.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task274_*.jsonl"}
input: input
answer: output
split: halves
