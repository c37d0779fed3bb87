"""The machine that we run on: its processor, operating system, threads and memory."""
