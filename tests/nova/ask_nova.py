"""Puts questions to the installed Nova: one JSON object a line in, one a line out.

Nova's config is global, so each question gets a forked process.
"""

import importlib
import json
import logging
import os
import sys
import traceback
import warnings

import libvirt_stand_in

warnings.simplefilter("ignore")
logging.disable()
libvirt_stand_in.install()
# The rest of Nova cannot be imported before this.
importlib.import_module("nova.objects").register_all()
services = importlib.import_module("services")

for line in sys.stdin:
    if os.fork() == 0:
        try:
            answer = services.answer(json.loads(line))
        except (Exception, SystemExit):  # noqa: BLE001
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
        os._exit(0)
    if os.wait()[1]:
        sys.exit("a forked process died")
