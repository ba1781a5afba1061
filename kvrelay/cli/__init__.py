"""The `kvrelay` command. Each subcommand imports its heavy parts only when it runs."""

import os

# gRPC's core would print a line for each connection that a peer closes.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
