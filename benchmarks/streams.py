"""Four callers of one worker's distilgpt2, side by side: python -m benchmarks.streams"""

import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorferry
from benchmarks import page

GPT = "distilbert/distilgpt2"
HANDLER = Path(__file__).parents[1] / "handlers" / "text_stream_handler.py"
PROMPTS = ["The ferry crossed the", "Once upon a time", "My favourite food is", "In the year 2050,"]
TOKENS = 32
ROUNDS = 5

Run = tuple[float, float, list[int]]  # the seconds to the first token and to the last, and the ids


def streamed(client: tensorferry.Client, model: str, prompt: str, start: threading.Barrier) -> Run:
    start.wait()
    started = time.perf_counter()
    request = {"prompt": prompt, "max_tokens": TOKENS}
    tokens = [(time.perf_counter() - started, each["id"]) for each in client.stream(model, request)]
    return tokens[0][0], tokens[-1][0], [token for _, token in tokens]


def together(client: tensorferry.Client, model: str, prompts: list[str]) -> list[Run]:
    start = threading.Barrier(len(prompts))
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: streamed(client, model, prompt, start), prompts))


def medians(rounds: list[list[Run]], part: int) -> list[float]:
    """For the caller that was first in each round, for the second, and so on."""
    ranked = (sorted(run[part] for run in runs) for runs in rounds)
    return [statistics.median(times) for times in zip(*ranked)]


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        for name, streams in (("turns", None), ("alone", 1)):
            options = {"handler": HANDLER, "streams": streams, "progress": False}
            tensorferry.pack(GPT, name=name, store=store, **options)  # type: ignore[arg-type]
        with tensorferry.serve(store, workers=1) as server, server.client() as client:
            lone = [together(client, "turns", [prompt]) for prompt in PROMPTS * 2][len(PROMPTS) :]
            rounds = {
                "One caller": lone,
                "Four, with `streams: 1`": [
                    together(client, "alone", PROMPTS) for _ in range(ROUNDS)
                ],
                "Four, in turn": [together(client, "turns", PROMPTS) for _ in range(ROUNDS)],
            }
    for runs in rounds["Four, in turn"]:
        assert [run[2] for run in runs] == [run[2] for [run] in lone], "the tokens differ"
    rows = [
        [name, *(", ".join(f"{s:.2f}" for s in medians(each, part)) for part in (0, 1))]
        for name, each in rounds.items()
    ]
    firsts = medians(rounds["Four, in turn"], 0)
    spread = (firsts[-1] - firsts[0]) / medians(lone, 0)[0]
    claim = "The four first tokens come within twice a lone caller's wait for its first"
    table = page.table(["Callers", "First token, s", "Last token, s"], rows)
    target = page.Target(claim, f"{spread:.1f} times", spread <= 2)
    sys.exit(not page.write_section("streams", table, [target]))


if __name__ == "__main__":
    main()
