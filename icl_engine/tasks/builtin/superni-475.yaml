version: 1
about: "Super-NaturalInstructions task 475, yelp polarity classification: Wang, Mishra et al. 2022."
kind: labels
format: superni
files: {train: superni/task475_yelp_polarity_classification.json}
hub: {path: Muennighoff/natural-instructions, data_files: "*/task475_*.jsonl"}
input: input
answer: output
split: halves
