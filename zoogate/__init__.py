"""Code shared by the server and the client: the wire format, receipts, losses and errors."""
