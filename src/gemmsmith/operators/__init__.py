"""The public operators: thin, and the same for every device."""
