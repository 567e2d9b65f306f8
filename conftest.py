pytest_plugins = ["scratch"]
