"""Progress on stderr, shown only once work has taken a noticeable time."""

import sys
from typing import Any

from tqdm import tqdm


def show_progress(description: str, total: int, unit: str) -> tqdm:
    """Return a progress bar to use as a context manager. The environment variable TQDM_DISABLE=1 hides it.

    Args:
        description: The label before the bar.
        total: The number of updates that complete it.
        unit: What one update counts, in the plural.
    """
    # In a log file, refresh rarely, and avoid the cursor movements of nested bars.
    options: dict[str, Any] = (
        {"mininterval": 0.2} if sys.stderr.isatty() else {"mininterval": 5.0, "position": 0}
    )
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=1.0, leave=False, **options)
