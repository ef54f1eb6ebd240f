"""Reading a model's files: its config, weights and adapter, and the table of families."""
