"""The parts of `auto`. Every decision about an image rests on that image's own answers."""
