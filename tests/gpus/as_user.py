"""`as_user.py UID ARGUMENTS...`: hotlap under another user id.

The libraries may lie where only root can read them, so they are imported before the id is dropped.
"""

import os
import sys

import rich.console
import rich.table  # noqa: F401

import hotlap.gpus.launch
import hotlap.gpus.status  # noqa: F401
from hotlap.cli import main

uid = int(sys.argv[1])
os.setgroups([])
os.setgid(uid)
os.setuid(uid)
os.umask(0o077)  # the strictest in use: sharing must not depend on it
main(sys.argv[2:])
