import os
import shutil
import subprocess

import pytest

from headlab.wording import command_line, note, show

AWKWARD = ["runs/\x1b[31mred", "it's\n\x07a", "\x9b1m é $HOME", os.fsdecode(b"caf\xe9"), "plain"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_printed_command_steers_no_terminal_and_works_when_pasted():
    line = command_line("compare", *AWKWARD)
    assert line.isprintable() and line.endswith(" plain")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"]).split(b"\0")
    assert words[-1 - len(AWKWARD) : -1] == [os.fsencode(word) for word in AWKWARD]


def test_a_message_keeps_its_lines_and_no_other_control_character(capsys):
    for write in show, note:
        write("In é\x1b]0;title\x07\r\nnext")
    assert capsys.readouterr() == ("In é\\x1b]0;title\\x07\\r\nnext\n",) * 2
