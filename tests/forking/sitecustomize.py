"""Hands a starting Ray worker over to the fork server, if there is one. See fork_server.py."""

import os
import sys

if "FORK_SERVER" in os.environ and "".join(sys.orig_argv[1:2]).endswith("default_worker.py"):
    import fork_server

    fork_server.hand_over()
