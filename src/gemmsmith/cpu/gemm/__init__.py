"""The product as a step: its records, loop nest, packers, microkernels and output stage."""
