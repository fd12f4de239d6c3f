"""Runs pytest on a database server from conda-forge: python -m tests.on_server PACKAGE=VERSION [PYTEST ARGUMENTS]"""

import os
import shutil
import subprocess
import sys
import tempfile


def main(package, *arguments):
    if shutil.which("micromamba") is None:
        print(f"Not run: micromamba is needed to fetch {package}.", file=sys.stderr)
        return int(os.environ.get("CI") == "true")
    with tempfile.TemporaryDirectory(prefix="session-store-") as folder:
        os.chmod(folder, 0o755)  # Under root, the server runs as another user.
        fetch = ["micromamba", "create", "--quiet", "--yes", "--prefix", f"{folder}/server", "-c", "conda-forge"]
        subprocess.run([*fetch, package], check=True)
        kind = "mysql" if package.startswith("mysql") else "postgresql"
        settings = {"TEST_DATABASES": kind, f"TEST_{kind.upper()}_URL": "local"}
        settings["PATH"] = f"{folder}/server/bin{os.pathsep}{os.environ['PATH']}"
        return subprocess.run([sys.executable, "-m", "pytest", *arguments], env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
