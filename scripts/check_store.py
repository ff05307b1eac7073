"""check_store.py NAME: fails if the archiver, writing NAME 1.0, would replace anything else."""

import sys
from pathlib import Path

from tensorferry import Error
from tensorferry.files.mar import read_archive

name = sys.argv[1]
path = Path("model_store", f"{name}.mar")
advice = f"Move it away, as make would write {name} 1.0 over it."
if path.exists():
    try:
        old = read_archive(path)
    except Error as error:
        sys.exit(f"{error}. {advice}")
    if (old.name, old.version) != (name, "1.0"):
        sys.exit(f"{path} holds {old.name} {old.version}. {advice}")
