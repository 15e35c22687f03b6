import configparser
import os

from nnet.cli.main import PROGRAMS
from tests.conftest import ROOT


def test_every_program_is_a_console_script_and_a_file_in_bin():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    scripts = setup["options.entry_points"]["console_scripts"].strip().splitlines()
    names = ["nnet", *(f"nnet-{program}" for program in PROGRAMS)]
    assert sorted(scripts) == sorted(f"{name} = nnet.cli.main:main" for name in names)
    assert all(os.access(ROOT / "bin" / name, os.X_OK) for name in names)
