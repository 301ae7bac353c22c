"""The pipelines behind the commands and the Python functions. They print nothing, and return result objects.

The suite, analysis and report packages are imported where they are used, so that a run starts without them.
"""
