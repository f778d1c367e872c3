"""What a server and its clients both speak: config.pbtxt, tensors, messages and wire formats."""
