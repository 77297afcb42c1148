"""Access to heavy libraries that whyrl does not require, and that only the user's own code imports."""

import sys
from typing import Any


def get_loaded_module(name: str) -> Any:
    """Return the module `name` if it has been imported, and otherwise None.

    An object of a library's type, or a draw from its global generator, exists only once that library is
    imported. So None is an exact answer, and costs none of the seconds that an import would.
    """
    return sys.modules.get(name)
