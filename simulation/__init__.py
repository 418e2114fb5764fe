"""The coordinator and the hospitals on one machine."""
