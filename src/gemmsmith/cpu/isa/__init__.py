"""Instruction sets. Each module gives what differs from the shared generators, and its rows of the table."""
