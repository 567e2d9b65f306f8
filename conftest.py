import signal

pytest_plugins = ["scratch"]


def pytest_configure():
    # A background job ignores it, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
