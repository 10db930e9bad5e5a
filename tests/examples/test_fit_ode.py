"""The example fits the same rates with optimize_for as diffrax does alone."""

import re
import runpy

import numpy as np
import pytest
from support import EXAMPLES


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs as plain JAX")
def test_both_fits_agree_and_are_timed(capsys):
    plain, ours = runpy.run_path(str(EXAMPLES / "fit_ode.py"))["main"](populations=16)
    np.testing.assert_allclose(ours, plain, rtol=0.02)
    errors = re.findall(r"steps in [\d.]+ s.*off by ([\d.]+)%", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 3  # The first guess is off by 5%.
