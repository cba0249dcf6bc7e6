"""Prints constraints.txt for the packages of the Python that runs it."""

from importlib.metadata import Distribution, distributions

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

OLDEST_PYTHON = Version("3.11")


def pin(package: Distribution) -> str:
    """Its version, without a build's label such as +cpu. A Python too old for it is left free to choose."""
    line = f"{canonicalize_name(package.name)}=={Version(package.version).public}"
    pythons = package.metadata.get_all("Requires-Python", [])
    for clause in SpecifierSet(",".join(pythons)):
        if clause.operator == ">=" and Version(clause.version) > OLDEST_PYTHON:
            return f'{line}; python_full_version >= "{clause.version}"'
    return line


if __name__ == "__main__":
    print("# The tested versions, which `make` installs. Written by `make constraints`.")
    pins = {pin(package) for package in distributions() if package.name not in ("gradbook", "pip")}
    print("\n".join(sorted(pins)))
