"""The tables of docs/performance.md that compare a measurement with a target."""
