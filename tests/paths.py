from pathlib import Path

ROOT = Path(__file__).parents[1]
TENSOR_HANDLER = ROOT / "handlers" / "tensor_handler.py"
TEST_HANDLERS = ROOT / "tests" / "handlers"
PROBE = TEST_HANDLERS / "probe.py"
