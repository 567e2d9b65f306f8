"""`python -m oarlock._driver HOME` starts a controller. Live supervisors know it by this name."""
