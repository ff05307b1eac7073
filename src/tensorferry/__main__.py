"""Starts the `tensorferry` command. With only the client installed, only bench can run."""

import signal
import sys

from tensorferry.errors import Error, with_flags
from tensorferry.packages import has_model_side, importing_model_side


def main() -> None:
    if sys.argv[1:2] == ["bench"] and not has_model_side():
        from tensorferry.bench import command

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        try:
            sys.exit(command.main(sys.argv[2:]))
        except Error as error:
            sys.exit(f"Error: {with_flags(str(error))}")
    try:
        with importing_model_side("the tensorferry command"):
            from tensorferry import cli
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}")
    cli.main(prog_name="tensorferry")


if __name__ == "__main__":
    main()
