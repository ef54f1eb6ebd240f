version: 1
about: "Super-NaturalInstructions task 403, creak commonsense inference: Wang, Mishra et al. 2022."
kind: labels
format: superni
files: {train: superni/task403_creak_commonsense_inference.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task403_*.jsonl"}
input: input
answer: output
split: halves
