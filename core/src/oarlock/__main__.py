import gc


def main() -> None:
    # Imports make no garbage, and collecting often during them is a tenth of their time.
    gc.set_threshold(100_000)
    from oarlock._cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
