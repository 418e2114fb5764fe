"""Hydra groups. A recipe's file lists what differs from plain FedAvg, and any other what differs from the defaults."""
