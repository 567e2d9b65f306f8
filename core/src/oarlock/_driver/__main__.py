import sys

from oarlock._controller.process import become_controller
from oarlock._host.home import Home

become_controller(Home(sys.argv[1]))
