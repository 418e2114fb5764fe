"""`flwr-client listen`: scoring films as they arrive, and returning results to the viewer."""
