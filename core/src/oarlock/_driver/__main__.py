import sys

from oarlock._driver.process import become_driver
from oarlock._host.home import Home

become_driver(Home(sys.argv[1]))
