"""The compiler's first form: a flow of instructions on whole arrays."""
