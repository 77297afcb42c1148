"""Decision Transformer's lists, as its download_d4rl_datasets.py writes them: D4RL's arrays, cut into a dict
for each episode. A dict that ends without `terminals` reached the time limit."""

from whyrl.io.readers.d4rl import get_array_roles, has_d4rl_arrays
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.table import RECORD_COLUMN, Schema, StepTable

LIBRARY = "Decision Transformer"


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a list of Decision Transformer episodes, and otherwise None."""
    if len(table.record_ids) < 2 or RECORD_COLUMN not in table.columns or not has_d4rl_arrays(table.columns):
        return None
    records = table.columns[RECORD_COLUMN]
    if (table.columns["terminals"].reshape(-1)[:-1][records[1:] == records[:-1]] == 1).any():
        return None  # these dicts are not whole episodes
    return Schema(LIBRARY, get_array_roles(table) | {"episode": [RECORD_COLUMN]})
