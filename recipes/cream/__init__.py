"""Cream of the Crop: supernet search and retraining."""
