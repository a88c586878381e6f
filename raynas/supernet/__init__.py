"""Networks with choices in them: the primitives, their space and costs, and extraction."""
