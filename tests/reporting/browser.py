import os
import re
import shutil
import subprocess

import pytest


def render_dom(page):
    """Load the file `page` in headless Chromium, with DNS disabled, and return its DOM."""
    assert not re.search(r"""(src|href)=["'](?!#|data:)|refresh""", page.read_text())
    browser = shutil.which("chromium") or pytest.skip("no chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={page.parent}/profile"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
