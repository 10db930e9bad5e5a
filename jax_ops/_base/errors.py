"""The exceptions that jax_ops adds to Python's own."""


class BuildError(RuntimeError):
    """Sources could not be compiled or linked. The message holds the compiler's own words.

    Example:
        with pytest.raises(jo.BuildError, match="error"):
            jo.load_inline("this is no C++")
    """

    __module__ = "jax_ops"


class LoadError(RuntimeError):
    """A shared library could not be opened as an op library.

    Example:
        try:
            ops = jo.load("libswish.so")
        except jo.LoadError:  # It was built for a newer CPU, say.
            ops = jo.load("swish.cc")
    """

    __module__ = "jax_ops"


class SchemaError(ValueError):
    """A schema is malformed, or disagrees with its kernels or rules.

    Example:
        with pytest.raises(jo.SchemaError, match="used twice"):
            jo.op("add(x: T, x: T) -> T")
    """

    __module__ = "jax_ops"
