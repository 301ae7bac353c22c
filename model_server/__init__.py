"""The server: it serves a zoo of image classifiers over gRPC, under audited query budgets."""
