"""The `tensorferry` command, where it may lack what it needs."""

import sys

from tensorferry.packages import importing_model_side


def main() -> None:
    try:
        with importing_model_side("the tensorferry command"):
            from tensorferry import cli
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    cli.main(prog_name="tensorferry")


if __name__ == "__main__":
    main()
