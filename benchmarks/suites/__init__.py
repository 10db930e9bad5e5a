"""Each module has a docstring, which heads its page, and `run()`, which yields Rows."""
