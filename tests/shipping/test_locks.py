"""The files in locks/ agree with each other and with pyproject.toml. `make locks` mends them."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
LISTS = SETTINGS["project"]["optional-dependencies"] | SETTINGS["dependency-groups"]


def applying(lines, python):
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    parsed = map(Requirement, lines)
    return [each for each in parsed if not each.marker or each.marker.evaluate(machine)]


def locked(name, python):
    versions = {}
    for each in applying((ROOT / f"locks/{name}.txt").read_text().splitlines(), python):
        (pin,) = each.specifier
        assert (pin.operator, each.url) == ("==", None)
        versions[each.name] = pin.version
    return versions


def required(lines, python):
    for each in applying(lines, python):
        if each.name != "jax-ops":
            yield each
        for extra in each.extras:
            yield from required(LISTS[extra], python)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("locks/*.txt")))
def test_a_lock_meets_its_requirements_with_the_tested_versions(name, python):
    versions, tested = locked(name, python), locked("test", python)
    lines = [*SETTINGS["project"]["dependencies"], *LISTS["build"], *LISTS[name]]
    for each in required(lines, python):
        assert versions[canonicalize_name(each.name)] in each.specifier
    assert versions == {package: tested.get(package, own) for package, own in versions.items()}
