"""Products with a small dimension, which would not repay the loop nest: a kind of step of their own."""
