"""Examples of running unmodified attack libraries against a gateway."""
