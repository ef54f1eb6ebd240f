"""Reading rows from tables, data frames, publishers' files and the Hugging Face Hub."""
