"""Starts the `tensorferry` command, or says what to install if only the client is installed."""

import sys

from tensorferry.packages import has_model_side, importing_model_side


def main() -> None:
    if sys.argv[1:2] == ["bench"] and not has_model_side():
        from tensorferry.bench import standalone

        standalone.main(sys.argv[2:])
    try:
        with importing_model_side("the tensorferry command"):
            from tensorferry import cli
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    cli.main(prog_name="tensorferry")


if __name__ == "__main__":
    main()
