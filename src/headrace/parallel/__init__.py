"""The ranks that run one model together, and what passes between them."""

from headrace.parallel.bootstrap import StoreLine
from headrace.parallel.courier import Courier
from headrace.parallel.crew import Crew, Hand
from headrace.parallel.group import Group
from headrace.parallel.mesh import Meeting, Mesh

ALONE = Mesh()

__all__ = ["ALONE", "Courier", "Crew", "Group", "Hand", "Meeting", "Mesh", "StoreLine"]
