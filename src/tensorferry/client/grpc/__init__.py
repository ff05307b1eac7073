"""The transport over TorchServe's own RPCs, which every engine has."""
