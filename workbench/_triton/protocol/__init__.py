"""KServe v2 messages to and from `InferRequest` and `InferResponse`. No sockets, no models."""
