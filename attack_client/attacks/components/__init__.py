"""Building blocks that attacks of several families share."""
