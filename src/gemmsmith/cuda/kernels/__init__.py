"""The Triton source. Its arguments are described in `launch`; only the compiler imports it."""
