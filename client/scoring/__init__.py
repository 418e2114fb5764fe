"""The one way from pixels to scores."""
