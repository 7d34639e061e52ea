"""Prints all that a script can see of how it was started. The tests run it under python and under traindbg."""

import atexit
import builtins
import os
import pickle
import sys
import threading


class Checkpoint:
    epoch: int


def show(name, value):
    print(f"{name}: {value!r}")


def after_the_last_line(name):
    show(name, type(pickle.loads(pickle.dumps(Checkpoint()))) is sys.modules["__main__"].Checkpoint)


def outlive_the_main_thread():
    threading.main_thread().join()
    after_the_last_line("thread")


show("globals", sorted(globals()))
for name in ("__name__", "__doc__", "__file__", "__cached__", "__package__"):
    show(name, globals()[name])
show("loader", (type(__loader__), getattr(__loader__, "name", None), getattr(__loader__, "path", None)))
show("spec", __spec__ and (__spec__.name, __spec__.origin))
show("builtins", __builtins__ is builtins)
show("is main", vars(sys.modules["__main__"]) is globals())
show("code file", sys._getframe().f_code.co_filename)
show("argv", sys.argv)
show("orig_argv", sys.orig_argv[1:])
show("path", sys.path)
show("cwd", os.getcwd())
show("annotations", Checkpoint.__annotations__)
show("handling", sys.exc_info())
show("excepthook", sys.excepthook is sys.__excepthook__)
show("heavy imports", [name for name in ("torch", "numpy", "numba", "pyarrow", "rich") if name in sys.modules])
atexit.register(after_the_last_line, "atexit")
threading.Thread(target=outlive_the_main_thread).start()
