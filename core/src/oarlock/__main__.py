import gc


def main() -> None:
    gc.disable()  # imports make no garbage, and collecting during them is a tenth of their time
    from oarlock._cli import main as cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
