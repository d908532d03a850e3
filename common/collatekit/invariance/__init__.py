"""`check_invariance`: does a sample give the same result in a batch as alone, and if not, why?"""

from .check import check_invariance
from .report import InvarianceReport

__all__ = ["InvarianceReport", "check_invariance"]
