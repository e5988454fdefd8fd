"""Every module imports where what only Unix has is missing."""

import subprocess
import sys

import pytest

# Libraries are loaded first, and as they are: only Perdure's own assumptions are on trial.
PROGRAM = """
import importlib, os, pathlib, select, signal, socket, sys, types
import perdure

root = pathlib.Path(perdure.__file__).parent
paths = (path.relative_to(root.parent).with_suffix("") for path in sorted(root.rglob("*.py")))
names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
names = [name for name in names if not name.endswith(("__main__", "sitecustomize"))]
for name in names:
    importlib.import_module(name)

for name in "fcntl grp posix pty pwd readline resource syslog termios tty uvloop".split():
    sys.modules[name] = None
for module, gone in {
    os: "fork forkpty register_at_fork getuid geteuid getgid getpgid setsid killpg uname nice "
        "getloadavg sched_getaffinity sysconf mkfifo pread pwrite fdatasync fchown chown wait4 "
        "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK WNOHANG",
    signal: "SIGKILL SIGHUP SIGQUIT SIGALRM SIGCHLD SIGPIPE SIGSTOP SIGCONT SIGUSR1 SIGUSR2 "
        "SIGWINCH alarm setitimer pause pthread_kill pthread_sigmask",
    select: "epoll poll",
    socket: "AF_UNIX SO_REUSEPORT TCP_USER_TIMEOUT MSG_DONTWAIT",
}.items():
    for name in gone.split():
        vars(module).pop(name, None)

for platform in sys.argv[1:]:
    sys.platform = platform
    if platform == "win32":
        sys.modules["msvcrt"] = types.ModuleType("msvcrt")
    for name in [name for name in sys.modules if name.partition(".")[0] == "perdure"]:
        del sys.modules[name]
    for name in names:
        importlib.import_module(name)
    print(platform, len(names))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there, every other test shows it")
@pytest.mark.slow
def test_no_module_needs_unix_to_be_imported(tmp_path):
    platforms = ["emscripten", "win32"]
    command = [sys.executable, "-c", PROGRAM, *platforms]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported = dict(map(str.split, done.stdout.splitlines()))
    assert list(imported) == platforms
    assert all(int(count) > 100 for count in imported.values())
