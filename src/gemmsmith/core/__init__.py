"""What a product is, whatever device runs it: types, geometry, the formula and kernel selection."""
