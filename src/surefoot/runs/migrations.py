"""Reading files of earlier format versions. They are upgraded in memory, and left as they are.

Most fields that version 2 added to `run.json` need nothing, as their defaults do what it did.
"""

import re
from typing import Any

import numpy as np

# Version 2 gave arrays the field's names. Those in users' own modules, under `arrays`, keep theirs.
_RENAMED_IN_2 = {
    r"^(policy\.network\.(?:actor|critic)\.trunk)\.eyes\.": r"\1.encoders.",
    r"^(optimizer\.(?!.*\.arrays\.).*\.trunk)\.eyes\.": r"\1.encoders.",
    r"^((?:policy|curiosity)\.\w*moments)\.seen$": r"\1.count",
    r"^curiosity\.frozen\.": "curiosity.rnd_target.",
    r"^tally\.": "episodes.",
    r"^cursor\.memory$": "runner.carry",
    r"^cursor\.ended$": "runner.done",
    r"^cursor\.": "runner.",
}
# Version 1 added this to a variance whenever it normalised.
_EPSILON_IN_1 = np.float32(1e-8)
_VARIANCE = re.compile(r"(policy|curiosity)\.\w*moments\.variance$")
_SETTINGS_IF_ABSENT: dict[str, dict[str, object]] = {
    "ppo": {
        "stagger_resets": False,
        "min_log_std": None,
        "max_log_std": None,
        "end_on_best": False,
    },
    "prune": {"structures": ["channels"]},
}


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """A run goes on as it began, also where a newer setting is on by default."""
    if record["kind"] in _SETTINGS_IF_ABSENT and isinstance(record.get("config"), dict):
        return record | {"config": _SETTINGS_IF_ABSENT[record["kind"]] | record["config"]}
    return record


def upgrade_arrays(arrays: dict[str, np.ndarray], version: int) -> dict[str, np.ndarray]:
    if version < 2:
        for pattern, replacement in _RENAMED_IN_2.items():
            arrays = {re.sub(pattern, replacement, name): x for name, x in arrays.items()}
        arrays = {
            name: x + _EPSILON_IN_1 if _VARIANCE.match(name) else x for name, x in arrays.items()
        }
    return arrays
