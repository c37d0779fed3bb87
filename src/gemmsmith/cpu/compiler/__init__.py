"""From Python to machine code: the IR builder, vector idioms and maths, and the JIT."""
