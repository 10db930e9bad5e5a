"""Says which replacements are on."""

from collections.abc import Mapping

import jax


def is_on(options: Mapping[str, object], name: str, is_due: bool = True) -> bool:
    """One that is None and `is_due` is on where it has been measured to win, which is on a CPU, and
    with the option `untimed` anywhere."""
    wanted = options[name]
    if wanted not in (True, False, None):
        raise TypeError(f"the option {name} must be True, False or None, not {wanted!r:.60}")
    if wanted is None:
        return is_due and (jax.default_backend() == "cpu" or bool(options["untimed"]))
    return bool(wanted)
