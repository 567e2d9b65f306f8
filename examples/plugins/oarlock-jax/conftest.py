pytest_plugins = ["oarlock.testing"]
