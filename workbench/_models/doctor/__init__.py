"""The doctor finds why a stored model does not load, here or on Triton, and fixes what it can.

The rules are the loader's. `examination` runs the loader's stages one by one and carries on past
a failure, and `trial` runs a copy of the model. `layout` and `advice` add explanations and
warnings, but never an error of their own. `report` shows the problems and applies their fixes.
"""

from workbench._models.doctor.examination import Examiner, standalone_examiner
from workbench._models.doctor.problems import Problem, Remedy
from workbench._models.doctor.report import Report
from workbench._models.doctor.trial import Depth

__all__ = ["Depth", "Examiner", "Problem", "Remedy", "Report", "standalone_examiner"]
