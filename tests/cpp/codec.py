"""The Python end of codec.cpp, and what it should see in a value."""

import ast
import os
import struct
import subprocess

import torch


class Thrown(Exception):
    """A C++ exception, as `DecodeError: its text`."""


class Codec:
    """One process for many calls, as libtorch is slow to load under a sanitizer."""

    def __init__(self, program):
        self._program = program
        self._process = None

    def __call__(self, command, data):
        if self._process is None:
            # LeakSanitizer needs ptrace, which containers often deny.
            options = {"ASAN_OPTIONS": "detect_leaks=0", **os.environ, "OMP_NUM_THREADS": "1"}
            self._process = subprocess.Popen(
                [self._program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=options
            )
        for part in (command.encode(), data):
            self._process.stdin.write(len(part).to_bytes(8, "little") + part)
        self._process.stdin.flush()
        outcome = self._read_part()
        output = self._read_part()
        if not outcome:
            raise AssertionError(f"exit {self.close()} on {command} of {data!r:.2000}; see stderr")
        if outcome != b"ok":
            raise Thrown(f"{outcome.decode()}: {output.decode()}")
        return output

    def sees(self, message):
        [description] = ast.literal_eval(self("describe", message).decode())
        return _with_python_floats(description)

    def close(self):
        """Ends the process, and returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode

    def _read_part(self):
        return self._process.stdout.read(int.from_bytes(self._process.stdout.read(8), "little"))


def description(value):
    """What `Codec.sees` should return for a message of this value."""
    match value:
        case torch.Tensor():
            dtype = str(value.dtype).removeprefix("torch.")
            return ("tensor", dtype, list(value.shape), *map(_element, value.flatten().tolist()))
        case dict():
            return ("dict", *(description(part) for pair in value.items() for part in pair))
        case list() | tuple():
            return (type(value).__name__, *map(description, value))
        case str():
            return ("str", value.encode(errors="surrogatepass"))
        case float():
            return ("float", int.from_bytes(struct.pack(">d", value)))
        case int() if not -(2**63) <= value < 2**63:
            return ("big int", value)
        case None:
            return ("None",)
    return (type(value).__name__, value)


def _element(number):
    """Floats as text, so that NaN equals NaN and 0.0 differs from -0.0."""
    if isinstance(number, complex):
        return [number.real.hex(), number.imag.hex()]
    return [number.hex()] if isinstance(number, float) else number


def _with_python_floats(node):
    if not isinstance(node, tuple):
        return node
    if node[0] != "tensor":
        return tuple(map(_with_python_floats, node))
    elements = (
        [float.fromhex(part).hex() for part in element.split()]
        if isinstance(element, str)
        else element
        for element in node[3:]
    )
    return (*node[:3], *elements)
