import gc
import sys


def main() -> None:
    # Imports make no garbage, and collecting often during them is a tenth of their time.
    gc.set_threshold(100_000)
    if sys.argv[1:] == ["--version"]:  # as click would answer, without importing the client
        from importlib.metadata import version

        print(f"oarlock, version {version('oarlock')}")
        return
    from oarlock._cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
