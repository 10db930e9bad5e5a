"""The compiler's third form, which states widths, masks and threads, and the passes that make
it."""
