from tensorferry.cli import main

main(prog_name="tensorferry")
