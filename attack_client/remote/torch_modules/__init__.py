"""Makes a user's torch module a model backend, without exporting it and without changing it."""
