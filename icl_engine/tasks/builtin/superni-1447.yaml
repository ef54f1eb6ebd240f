version: 1
about: "Super-NaturalInstructions task 1447, drug extraction ade: Wang, Mishra et al. 2022."
kind: open
format: superni
files: {train: superni/task1447_drug_extraction_ade.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task1447_*.jsonl"}
input: input
answer: output
split: halves
