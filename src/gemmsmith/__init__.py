"""Fast matrix multiplication, in every precision that neural networks use."""
