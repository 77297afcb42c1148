"""The entry point of the `whyrl` command and of `python -m whyrl`."""

from whyrl import cli
from whyrl.cli.supervisor import run_supervised


def main() -> None:
    run_supervised(cli.main)


if __name__ == "__main__":
    main()
