"""Runs Flower's `flwr-clientapp` in a new process for each line on standard input, without PyTorch's import each time.

A line holds, between tabs, the file for its output and then its arguments.
"""

import gc
import os
import signal
import sys

if __name__ == "__main__":
    import torch._dynamo  # noqa: F401
    from flwr.supernode.cli import flwr_clientapp

    import cxrfed.client.transport.stock  # noqa: F401

    gc.freeze()  # or each child's collections would copy all the memory that it shares
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            log, *sys.argv[1:] = line.strip().split("\t")
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
            sys.exit(flwr_clientapp())
