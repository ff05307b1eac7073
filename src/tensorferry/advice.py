"""The client's errors name Python's arguments. A command has to name its flags instead."""

_FLAGS = {
    "raise timeout=": "raise --timeout",
    "pass raw=True": "give --raw",
    "pass key_file=": "pass --key-file",
    ", or token=": "",
    "pass token= the inference key from": "pass --key-file",
    ", or key_file=": "",
    " credentials=": " --ca-file",
    'engine="ray"': "--engine ray",
    "direct=True, but": "--direct was given, but",
}


def with_flags(text: str) -> str:
    for argument, flag in _FLAGS.items():
        text = text.replace(argument, flag)
    return text
