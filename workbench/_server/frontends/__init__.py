"""HTTP, gRPC and metrics: thin translations onto one set of operations."""
