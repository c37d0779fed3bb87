"""Generators that every instruction set shares: microkernels, packers and the output stage."""
