"""What answers the coordinator. All that leaves a hospital is worked out here."""
