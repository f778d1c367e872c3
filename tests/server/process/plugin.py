"""`pytest -p tests.server.process.plugin` runs any test with `process=True`."""

from functools import partial

import workbench as wb

wb.serve = partial(wb.serve, process=True)
