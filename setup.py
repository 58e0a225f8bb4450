"""Adds the start-up file that reads our variables to wheel, sdist and editable installs."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# The name sorts after "__editable__*", so that an editable install is importable by then.
START_UP = "strideguard.pth"
LINE = (
    "import os; {os.environ.get('STRIDEGUARD', '').strip().lower(),"
    " os.environ.get('STRIDEGUARD_WATCH', '').strip().lower()}"
    " <= {'', '0', 'false', 'off', 'no'} or __import__('strideguard')\n"
)


class BuildWithStartUp(build_py):
    def run(self) -> None:
        super().run()
        install = self.get_finalized_command("install")
        folder = Path(install.install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / START_UP).write_text(LINE)


setup(cmdclass={"build_py": BuildWithStartUp})
