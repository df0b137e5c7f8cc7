"""swiftguard on a pseudo-terminal of its own, as at a user's prompt."""

import contextlib
import fcntl
import os
import select
import struct
import termios


class Terminal:
    def __init__(self, machine, line, *words):
        self.master, slave = os.openpty()
        self.resize(100)
        self.screen = ""
        self.process = machine.start(
            line,
            *words,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            prepare=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def resize(self, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", 30, columns, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    def wait_for(self, text):
        while text not in self.screen:
            assert select.select([self.master], [], [], 60)[0], self.screen
            self.screen += os.read(self.master, 65536).decode(errors="replace")

    def finish(self):
        with contextlib.suppress(OSError):  # how a pty says that its other end has closed
            self.wait_for("\0")
        code = self.process.wait(60)
        os.close(self.master)
        return code
