"""One kind of step for all elementwise work, copies, gathers, and reductions along an axis."""
