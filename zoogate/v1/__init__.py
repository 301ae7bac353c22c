"""Version 1 of the gateway API: gateway.proto and the stubs that `make proto` generates from it."""
