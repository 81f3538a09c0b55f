"""``help()`` on a public name explains each of its arguments."""

import inspect
import re

import pytest

import torchrl_devicekit as dk
from tests.test_public_api import reference


def list_public_names():
    """Each name in the reference, which another test keeps complete."""
    for section, names in reference().items():
        owner = dk if section == dk.__name__ else getattr(dk, section.removeprefix(f"{dk.__name__}."))
        yield from (pytest.param(getattr(owner, name), id=f"{section}.{name}") for name in names)


def find_unexplained_arguments(public):
    function = public.__init__ if inspect.isclass(public) else public
    if not inspect.isfunction(function):
        return []
    # A class may explain its arguments in its own docstring or in that of its __init__.
    blocks = re.findall(
        r"^Args:\n((?:    .*\n?)+)",
        "\n\n".join(inspect.cleandoc(part.__doc__ or "") for part in {public, function}),
        re.M,
    )
    explained = re.findall(r"^    \**(\w+):", "\n".join(blocks), re.MULTILINE)
    return [name for name in inspect.signature(function).parameters if name not in ("self", *explained)]


@pytest.mark.parametrize("public", list(list_public_names()))
def test_a_public_name_has_a_docstring_that_explains_each_argument(public):
    assert public is None or public.__doc__  # An attribute's default has no docstring.
    assert find_unexplained_arguments(public) == []


def test_an_argument_that_the_block_leaves_out_is_found():
    def function(first, second, *others):
        """Do nothing with second.

        Args:
            first: Explained.
            *others: Explained too.

        Returns:
            second: Not an argument here.
        """

    assert find_unexplained_arguments(function) == ["second"]
