"""Studies: many runs over models, tasks and seeds, described by one file."""
