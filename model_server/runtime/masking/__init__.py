"""Automatic BPDA: finds the parts of a graph that mask gradients, and builds a surrogate with smooth derivatives.

`screening` needs no torch. `smoothing` is the entry point of the numerical analysis.
"""
