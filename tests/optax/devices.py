"""JAX fixes its devices at start-up, so a test file that needs several runs itself in another process."""

import json
import os
import subprocess
import sys


def on_four_devices(path):
    """What the file prints, as JSON."""
    flags = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
