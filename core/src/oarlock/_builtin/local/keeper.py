"""A controller of the first release starts its supervisors through a module of this name."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from oarlock._supervisor.standalone.forking import main as main
else:
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", "..", "_supervisor"))
    from standalone.forking import main as main
