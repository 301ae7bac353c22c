"""Changes that occur without an attacker, as finite sets of transforms."""
