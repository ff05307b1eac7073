"""The transport over TorchServe's own RPCs. Protobuf and gRPC's statuses end here."""
