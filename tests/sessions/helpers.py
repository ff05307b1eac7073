from pathlib import Path

import torch

from benchmarks.archiver import archive
from tests.sessions.models import HIDDEN, WIDTH, Cell, Listener

MODELS = Path(__file__).with_name("models.py")


def archive_of(store, name, config="{}", version="1.0"):
    (store / "handler.py").write_text("from models import Handler as Base\nclass Own(Base): pass\n")
    (store / f"{name}.yaml").write_text(config)
    files = {"config_file": store / f"{name}.yaml", "extra_files": MODELS}
    return archive(store, name, store / "handler.py", version, **files)


def chunks_of(caller, count=6):
    generator = torch.Generator().manual_seed(caller)
    return list(torch.randn(count, 1, WIDTH, generator=generator))


@torch.no_grad()
def own_listener(chunks):
    return list(map(Listener(), chunks))


@torch.no_grad()
def own_cell(chunks):
    cell, answers = Cell(), [{"next": torch.zeros(1, HIDDEN)}]
    for chunk in chunks:
        answers.append(cell(chunk, answers[-1]["next"]))
    return answers[1:]
