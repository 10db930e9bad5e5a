"""The compiler's second form, loops over single values, and the passes on it."""
