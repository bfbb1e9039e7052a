"""The quality rules of Gopher, C4 and FineWeb, and the compiled loops that measure for them."""
