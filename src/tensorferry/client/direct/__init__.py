"""The direct protocol, which the native server speaks on its gRPC port."""
