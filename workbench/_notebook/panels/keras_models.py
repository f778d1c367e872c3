"""The Keras models that a panel can offer to export."""

import sys
from collections import deque
from typing import Any

from IPython.core.getipython import get_ipython

from workbench import mnist

_last_training: deque[mnist.Training] = deque(maxlen=1)


def remember(training: mnist.Training) -> None:
    """Offer this run's model too, though no variable may hold it."""
    _last_training.append(training)


def find() -> dict[str, Any]:
    """Models by label: the last one trained in a panel, then those in the notebook's variables."""
    shell = get_ipython()
    candidates = {"Last trained model": next(iter(_last_training), None)}
    candidates |= shell.user_ns.copy() if shell else {}
    # If nobody has imported Keras there are no models, and importing it would take seconds.
    model_type = getattr(sys.modules.get("keras"), "Model", ())
    found = {}
    for label, value in candidates.items():
        if label.startswith("_"):
            continue
        # `isinstance` would ask lazy proxies for their `__class__`, and so wake them.
        if issubclass(type(value), model_type):
            found[label] = value
        elif type(value) is mnist.Training and value.done and not value.error:
            found[label] = value.result()
    return found
