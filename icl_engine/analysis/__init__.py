"""Reading and measuring responses. Pure functions, no torch."""
