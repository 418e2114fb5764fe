# Plain FedAvg: every recipe setting at its default.
name: fedavg
