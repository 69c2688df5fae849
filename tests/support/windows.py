"""Shows Skiplock's own modules an imitation of Windows, while other modules see the real system.

Importing this module starts it, so a test must not. To run tests: pytest -p tests.support.windows
To run a script or a module: python tests/support/windows.py [-m] NAME [ARGUMENT...]
"""

import asyncio
import builtins
import os
import runpy
import select
import signal
import socket
import stat
import subprocess
import sys
import time
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace

SOURCE = str(Path(__file__).parents[2] / "src")
MISSING_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
MISSING_NAMES = {
    os: """O_CLOEXEC O_NONBLOCK WNOHANG chown fchmod fdatasync fork get_blocking geteuid getloadavg
        getpgid getuid killpg lockf mkfifo nice pipe2 pread pwrite register_at_fork
        sched_getaffinity set_blocking setpgid setsid statvfs sysconf uname wait waitid""",
    select: "POLLERR POLLHUP POLLIN POLLOUT PIPE_BUF epoll kqueue poll",
    signal: """SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGTSTP SIGUSR1
        SIGWINCH SIG_BLOCK SIG_SETMASK alarm pause pthread_kill pthread_sigmask setitimer""",
    socket: "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL SO_REUSEPORT TCP_USER_TIMEOUT recv_fds send_fds",
    time: "CLOCK_MONOTONIC clock_gettime tzset",
}
SIGBREAK = signal.SIGQUIT
CREATE_NO_WINDOW = 0x08000000
# Seconds between the ticks of the clocks, before Python 3.13.
TICK = 1 / 64


class Imitation(ModuleType):
    def __init__(self, real, **different):
        super().__init__(real.__name__)
        vars(self).update(different, _real=real, _missing=MISSING_NAMES.get(real, "").split())

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on Windows")
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)


def is_socket(file):
    return stat.S_ISSOCK(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode)


def not_for_sockets(function):
    def call(descriptor, *args):
        assert not is_socket(descriptor), f"on Windows, os.{function.__name__} takes no socket"
        return function(descriptor, *args)

    return call


def never(reason):
    def call(*args, **kwargs):
        raise AssertionError(f"on Windows, {reason}")

    return call


def select_sockets(*arguments):
    files = [file for each in arguments[:3] for file in each]
    assert files, "on Windows, select needs a socket"
    assert all(map(is_socket, files)), "on Windows, select takes only sockets"
    return select.select(*arguments)


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        return server.accept()[0], client


def popen(command, *, startupinfo=None, creationflags=0, **options):
    assert not options.keys() & {"pass_fds", "preexec_fn", "process_group", "start_new_session"}
    handles = startupinfo.lpAttributeList["handle_list"] if startupinfo else ()
    assert all(map(os.get_inheritable, handles))
    script = next(at for at, part in enumerate(command) if at and not part.startswith("-"))
    command = [*command[:script], __file__, *command[script:]]
    has_own_console = bool(creationflags & CREATE_NO_WINDOW)
    return subprocess.Popen(command, pass_fds=handles, start_new_session=has_own_console, **options)


def coarse(clock):
    return wraps(clock)(lambda: clock() // TICK * TICK)


def with_peak_working_set(psutil):
    class Process(psutil.Process):
        def memory_info(self):
            return SimpleNamespace(peak_wset=super().memory_info().rss)

    return Imitation(psutil, Process=Process)


def is_ours(names):
    return (names or {}).get("__file__", "").startswith(SOURCE)


def remove_from_loop(name):
    real = getattr(asyncio.SelectorEventLoop, name)

    def method(*args):
        if is_ours(sys._getframe(1).f_globals):
            raise NotImplementedError(f"the Proactor loop has no {name}")
        return real(*args)

    setattr(asyncio.SelectorEventLoop, name, method)


def imitate():
    assert "skiplock" not in sys.modules
    parent, real_import = os.getppid(), builtins.__import__
    imitations = {
        "os": Imitation(
            os,
            name="nt",
            getppid=lambda: parent,
            kill=never("os.kill ends the process or sends it Ctrl-C, even with signal 0"),
            execve=never("os.execve starts another process and ends this one"),
            **{each.__name__: not_for_sockets(each) for each in (os.dup, os.read, os.write)},
        ),
        "select": Imitation(select, select=select_sockets),
        "signal": Imitation(signal, SIGBREAK=SIGBREAK),
        "socket": Imitation(socket, socketpair=tcp_pair),
        "subprocess": Imitation(
            subprocess, Popen=popen, STARTUPINFO=SimpleNamespace, CREATE_NO_WINDOW=CREATE_NO_WINDOW
        ),
        "sys": Imitation(sys, platform="win32"),
        "time": Imitation(time, monotonic=coarse(time.monotonic), time=coarse(time.time)),
    }

    def import_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
        if not is_ours(globals):
            return real_import(name, globals, locals, fromlist, level)
        if name in MISSING_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r} on Windows", name=name)
        module = real_import(name, globals, locals, fromlist, level)
        if name == "psutil":
            return with_peak_working_set(module)
        return imitations.get(module.__name__, module)

    builtins.__import__ = import_on_windows
    for name in ("add_reader", "add_writer", "add_signal_handler"):
        remove_from_loop(name)


imitate()
if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
