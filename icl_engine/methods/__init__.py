"""The methods that find a mask or a vector on training rows, and their random controls."""
