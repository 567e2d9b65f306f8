"""A controller of the first release imports this late, so it may do so after an upgrade."""

from oarlock._supervisor.survivors import end_survivors as end_survivors
