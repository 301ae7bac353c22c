"""Challenges: a model and a set of images, with a query budget for each image that the server enforces."""
