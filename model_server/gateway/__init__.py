"""The gRPC server: authentication, admission control, validation and charging of requests."""
