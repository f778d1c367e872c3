"""What a Triton `model.py` imports as `triton_python_backend_utils`.

The build installs this file under that name.
"""

from workbench._models.backends.python.pb_utils import *  # noqa: F403
from workbench._models.backends.python.pb_utils import __all__  # noqa: F401
