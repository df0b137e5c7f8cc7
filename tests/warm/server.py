"""`python server.py PID MODULES FOLDER...` imports the modules, and runs the commands of ask.py until PID ends.

The folders hold swiftguard and what it needs. Each command is a fork, and so is every Python program that it starts in
turn: swiftguard, its keeper, `swift`, torchrun and the ranks. They are still processes, with their own parents,
variables, streams, limits and exit codes, and a trainer still runs the `sitecustomize` on its PYTHONPATH. It only finds
its libraries imported.
"""

import atexit
import contextlib
import gc
import importlib.util
import json
import os
import resource
import runpy
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

PROGRAMS = os.path.dirname(sys.executable)
LIBRARIES = sys.path[1:]
LAUNCHERS = {"swiftguard", "swift", "torchrun", "torch.distributed.run"}  # a probe in them would be inherited


def import_the_libraries(names):
    """A process that has asked CUDA for its cards cannot hand them to a fork, so the answer is given here."""
    import torch

    answers = {"is_available": lambda: True, "device_count": lambda: 1, "get_device_capability": lambda *_: (8, 0)}
    with mock.patch.multiple(torch.cuda, **answers) if "EMULATED_GPU" in os.environ else contextlib.nullcontext():
        for name in names:
            with contextlib.suppress(ImportError):  # each environment has only some
                importlib.import_module(name)
    if "EMULATED_GPU" in os.environ:  # nor may torchrun ask, which it does only to place its ranks near their cards
        config = torch.distributed.run.LaunchConfig
        config.__post_init__ = mock.patch("torch.accelerator.is_available", lambda: False)(config.__post_init__)


def set_swiftguard_aside():
    """No trainer may find it imported."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "swiftguard"}


def python_words(argv, env):
    """What follows `python` in a command that this interpreter would run from a file, or else None."""
    path = shutil.which(argv[0], path=env.get("PATH"))
    if path is None or os.path.dirname(path) != PROGRAMS or "-c" in argv[1:3]:
        return None
    words = list(map(os.fspath, argv[1:]))
    return words if os.path.basename(path).startswith("python") else [path, *words]


def become(words, env):
    """In the place of `exec`. It never returns, so nothing of the program before it is finalised."""
    code = 1
    try:
        forget_the_program(dict(env))
        run(words)
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.modules["multiprocessing.util"]._exit_function()
            flush()
        os._exit(code)


def forget_the_program(env):
    gc.freeze()
    gc.enable()
    atexit._clear()
    os.environ.clear()
    os.environ.update(SET_BY_IMPORTS | env)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not (os.get_inheritable(number) or stat.S_ISREG(os.fstat(number).st_mode)):
                os.dup2(nothing, number, inheritable=False)  # the other end sees it close
    set_swiftguard_aside()


def run(words):
    is_isolated = "-I" in words[:2]
    while words[0] in ("-I", "-S", "-u"):
        words = words[1:]
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    paths = [] if is_isolated else filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [*map(os.path.abspath, paths), *LIBRARIES]
    if not is_isolated and os.path.basename(sys.argv[0]) not in LAUNCHERS and importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if is_module:
        sys.path.insert(0, os.getcwd())
        if sys.argv[0] == "swiftguard":
            sys.path += SUPERVISORS_PATH
            sys.modules.update(SUPERVISOR)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


def flush():
    sys.stdout.flush()
    sys.stderr.flush()


def execve(path, argv, env, original=os.execve):
    if os.path.exists(path) and (words := python_words([os.fsdecode(path), *argv[1:]], env)):
        become(words, env)
    original(path, argv, env)


def popen(self, args, *more, original=subprocess.Popen.__init__, **options):
    env = options.get("env") or os.environ
    if not isinstance(args, str) and (words := python_words(args, env)):
        flush()
        options["preexec_fn"] = lambda: become(words, env)
    original(self, args, *more, **options)


def answer(connection):
    """Runs one command, and kills it if whoever asked has gone."""
    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    argv, env, folder, limit = json.loads(connection.makefile().readline())
    if not (command := os.fork()):
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.chdir(folder)
        resource.setrlimit(resource.RLIMIT_DATA, limit)
        os.execvpe(argv[0], argv, env)
    if connection in select.select([connection, os.pidfd_open(command)], [], [])[0]:
        os.kill(command, signal.SIGKILL)
    connection.sendall(str(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])).encode())


def serve(listener, owner):
    while owner not in select.select([listener, owner], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                try:
                    answer(connection)
                finally:
                    os._exit(0)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    owner = os.pidfd_open(int(sys.argv[1]))
    given = dict(os.environ)
    sys.path[:] = LIBRARIES
    import_the_libraries(sys.argv[2].split())
    SUPERVISORS_PATH = sys.argv[3:]
    sys.path += SUPERVISORS_PATH
    for name in ("cli.commands", "shell.entry", "run.controller"):
        importlib.import_module(f"swiftguard.{name}")
    SUPERVISOR = set_swiftguard_aside()
    SET_BY_IMPORTS = dict(os.environ.items() - given.items())
    os.execve = execve
    subprocess.Popen.__init__ = popen
    listener = socket.create_server("socket", family=socket.AF_UNIX)
    gc.collect()
    gc.freeze()
    print("ready", int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() >> 20, flush=True)
    os.dup2(2, 1)
    serve(listener, owner)
