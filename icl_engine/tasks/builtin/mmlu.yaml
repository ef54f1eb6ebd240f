version: 1
about: "MMLU, 57 subjects: Hendrycks et al. 2021."
kind: labels
instruction: Answer the multiple-choice question with the letter of the right choice.
format: mmlu
files: {train: mmlu/test}
hub: {path: cais/mmlu, name: all, train: test}
input: [question, A, B, C, D]
answer: answer
split: halves
labels:
  A: {values: 0}
  B: {values: 1}
  C: {values: 2}
  D: {values: 3}
group: subject
categories:
  STEM:
    - abstract_algebra
    - astronomy
    - college_biology
    - college_chemistry
    - college_computer_science
    - college_mathematics
    - college_physics
    - computer_security
    - conceptual_physics
    - electrical_engineering
    - elementary_mathematics
    - high_school_biology
    - high_school_chemistry
    - high_school_computer_science
    - high_school_mathematics
    - high_school_physics
    - high_school_statistics
    - machine_learning
  social sciences:
    - econometrics
    - high_school_geography
    - high_school_government_and_politics
    - high_school_macroeconomics
    - high_school_microeconomics
    - high_school_psychology
    - human_sexuality
    - professional_psychology
    - public_relations
    - security_studies
    - sociology
    - us_foreign_policy
  humanities:
    - formal_logic
    - high_school_european_history
    - high_school_us_history
    - high_school_world_history
    - international_law
    - jurisprudence
    - logical_fallacies
    - moral_disputes
    - moral_scenarios
    - philosophy
    - prehistory
    - professional_law
    - world_religions
  other:
    - anatomy
    - business_ethics
    - clinical_knowledge
    - college_medicine
    - global_facts
    - human_aging
    - management
    - marketing
    - medical_genetics
    - miscellaneous
    - nutrition
    - professional_accounting
    - professional_medicine
    - virology
