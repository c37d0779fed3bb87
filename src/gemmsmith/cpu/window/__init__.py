"""Steps that slide a window over channels-last images: special convolutions, pooling and resizing."""
