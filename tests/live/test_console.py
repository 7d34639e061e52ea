"""`traindbg attach` in a pseudo-terminal, read through a terminal emulator."""

import os
import sys
import time
from contextlib import closing, suppress

import pexpect
import pyte
from live.steering import SECONDS, endless, steered

from traindbg.cli.main import main

UP, CTRL_C, CTRL_D, CTRL_U = "\x1b[A", "\x03", "\x04", "\x15"


class Terminal:
    def __init__(self, folder, home):
        settings = os.environ | {"TERM": "xterm", "HOME": str(home), "XDG_STATE_HOME": str(home)}
        command = ["-m", "traindbg", "attach", str(folder)]
        self.process = pexpect.spawn(sys.executable, command, env=settings, dimensions=(40, 120))
        self.screen = pyte.Screen(120, 40)
        self.screen.write_process_input = self.process.send  # The console asks where the cursor is.
        self._stream = pyte.ByteStream(self.screen)

    def until(self, is_there):
        deadline = time.monotonic() + SECONDS
        while not is_there():
            assert time.monotonic() < deadline, "\n".join(self.screen.display)
            with suppress(pexpect.TIMEOUT):
                self._stream.feed(self.process.read_nonblocking(1 << 16, 0.05))

    def shows(self, text):
        self.until(lambda: any(text in line for line in self.screen.display))

    def type(self, keys, line):
        self.process.send(keys)
        self.until(lambda: self.screen.display[self.screen.cursor.y].rstrip() == f"(traindbg) {line}".rstrip())

    def enter(self, keys, reply):
        self.process.send(f"{keys}\r")
        self.shows(reply)
        self.type("", "")

    def close(self):
        self.process.close(force=True)


def test_the_console_steers_completes_and_remembers(tmp_path):
    with steered(endless(), tmp_path) as job, closing(Terminal(job.folder, tmp_path)) as terminal:
        terminal.type("", "")
        terminal.enter("help", "run until that leaf module has returned")
        terminal.enter("step 2", "waiting before step 2")
        terminal.until(lambda: "waiting | before step 2 | loss 0." in terminal.screen.display[-1])
        terminal.type("unt\t", "until")
        terminal.type(" ac\t", "until act")
        terminal.enter("", "waiting after act in step 2")
        terminal.type("watch tensor_too_l\t", "watch tensor_too_large")
        terminal.type(" max\t", "watch tensor_too_large max_gt=")
        terminal.type("0 on no\t", "watch tensor_too_large max_gt=0 on norm")
        terminal.enter("", " 1  tensor_too_large max_gt=0 on norm")
        terminal.type("tensor fc1:o\t", "tensor fc1:output")
        terminal.enter(CTRL_U + "tensor fc1.weight", "Net/fc1.weight at step 2")
        terminal.enter("stpe", "Did you mean step?")

        terminal.process.send("step 999999\r")
        job.wait_for("running")
        terminal.shows("warning[watchpoint]")
        terminal.until(lambda: terminal.screen.display[-1].startswith("running | step"))
        terminal.process.send(CTRL_C)
        step = job.wait_for("waiting")["step"]
        terminal.shows(f"waiting before step {step}")
        terminal.until(lambda: "1 warning" in terminal.screen.display[-1])
        job("step")  # Another client's doing.
        terminal.shows(f"waiting before step {step + 1}")
        terminal.type(UP, "step 999999")
        terminal.process.send(CTRL_U + CTRL_D)
        terminal.process.expect("The job stays paused", SECONDS)
        assert terminal.process.wait() == 0
        assert job.at("status") == ("waiting", step + 1)
    assert "until act" in next(tmp_path.rglob("history")).read_text()


def test_attach_refuses_a_pipe_and_a_job_that_has_ended(tmp_path, capsys):
    with steered(endless(), tmp_path) as job:
        assert main(["attach", str(job.folder)]) == 2
    assert main(["attach", str(job.folder)]) == 2
    said = capsys.readouterr().err
    assert "needs a terminal" in said and "its state is halted" in said
