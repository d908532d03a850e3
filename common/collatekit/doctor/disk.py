"""Let a script write what it likes, and leave the disk as it was.

A file that existed before is never touched. The script writes to a copy in the doctor's folder,
and reads that copy from then on. If it deletes the file, the file is only hidden from it.

A new file or folder is made where the script asks, so that any library can read it, and is removed
when the run ends. To keep some would do harm: a cache's folder without the cache breaks a script.

The state is kept in files, which forked processes share. Each is named after an inode:

    copies/INODE    what the script wrote in place of an old file
    deleted/INODE   an old file or folder that the script believes to be gone
    new/INODE       the path of something that the script made
"""

import atexit
import contextlib
import errno
import importlib.util
import os
import pathlib
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

real = SimpleNamespace(**vars(os), open_file=open)  # the functions before they are patched


def protect_files(folder: Path) -> None:
    """Patch Python's file functions, and the savers that bypass them. `folder` stays writable."""
    disk = Disk(folder)
    patches = {
        real.open_file: disk.open_file,
        real.open: disk.open,
        real.stat: disk.stat,
        real.lstat: partial(disk.stat, follow_symlinks=False),
        real.listdir: disk.listdir,
        real.scandir: disk.scandir,
        real.mkdir: disk.mkdir,
        real.rmdir: disk.rmdir,
        real.remove: disk.remove,
        real.unlink: disk.remove,
        real.rename: disk.rename,
        real.replace: disk.rename,
        real.link: partial(disk.link, real.link),
        real.symlink: partial(disk.link, real.symlink),
        real.truncate: disk.saver(real.truncate, 0, keep=True),
        real.chmod: disk.saver(real.chmod, 0, keep=True),
        real.utime: disk.saver(real.utime, 0, keep=True),
        real._exit: disk.exit,
        torch.save: disk.saver(torch.save, 1),
        torch.load: disk.loader(torch.load),
        torch.export.save: disk.saver(torch.export.save, 1),
        # These keep the real open() in a table of their own.
        np.savetxt: disk.saver(np.savetxt, 0),
        np.loadtxt: disk.loader(np.loadtxt),
        np.genfromtxt: disk.loader(np.genfromtxt),
    }
    savers: list[Any] = []
    if hasattr(torch.jit, "save"):  # which torch 2.16 has dropped
        patches[torch.jit.save] = disk.saver(torch.jit.save, 1)
        patches[torch.jit.load] = disk.loader(torch.jit.load)
        savers += [torch.jit.ScriptModule, torch.jit.RecursiveScriptModule]
    if importlib.util.find_spec("safetensors"):
        safetensors = importlib.import_module("safetensors")
        patches[safetensors.serialize_file] = disk.saver(safetensors.serialize_file, 1)
        patches[safetensors.safe_open] = disk.loader(safetensors.safe_open)
    if importlib.util.find_spec("tokenizers"):
        savers.append(importlib.import_module("tokenizers").Tokenizer)
    for cls in savers:
        cls.save = disk.saver(cls.save, 1)
    _replace_everywhere(patches)
    _map_old_files_privately(disk)
    _refuse_other_writes(disk)
    atexit.register(disk.finish)


def remove_new_files(folder: Path) -> None:
    """Remove what a run made. A run does so itself when it ends, unless it is killed."""
    notes = {note: os.fsdecode(note.read_bytes()) for note in folder.glob("disk/new/*")}
    for note, path in sorted(notes.items(), key=lambda item: item[1], reverse=True):
        # Something else may have taken the name, or have put its own files into the folder.
        with contextlib.suppress(OSError):
            status = real.lstat(path)
            if _inode(status) == note.name:
                remove = real.rmdir if stat.S_ISDIR(status.st_mode) else real.remove
                remove(path)
        real.remove(note)


class Disk:
    """The disk as the script sees it. Most methods stand in for the `os` function of their name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.process = os.getpid()
        self.unprotected = [self.folder, Path("/dev"), Path("/proc"), *_download_caches()]
        shutil.rmtree(self.folder / "disk", ignore_errors=True)  # an earlier run's
        for kind in ("copies", "deleted", "new"):
            (self.folder / "disk" / kind).mkdir(parents=True)

    def note(self, kind: str, path: Any, dir_fd: int | None = None, follow: bool = False) -> str:
        """Where the note of this kind about `path` is, or would be."""
        status = real.stat(path, dir_fd=dir_fd, follow_symlinks=follow)
        return f"{self.folder}/disk/{kind}/{_inode(status)}"

    def has(self, kind: str, path: Any, dir_fd: int | None = None, follow: bool = False) -> bool:
        try:
            return os.access(self.note(kind, path, dir_fd, follow), os.F_OK)
        except OSError:
            return False

    def add(self, kind: str, path: Any, dir_fd: int | None = None) -> None:
        with real.open_file(self.note(kind, path, dir_fd), "wb") as note:
            note.write(os.fsencode(os.path.abspath(path)))

    def drop(self, kind: str, path: Any, dir_fd: int | None = None) -> None:
        with contextlib.suppress(OSError):
            real.remove(self.note(kind, path, dir_fd))

    def is_protected(self, path: Any) -> bool:
        parent, name = os.path.split(os.fsdecode(path))
        place = Path(os.path.realpath(parent), name)  # a link into a cache is the user's own
        return not any(place.is_relative_to(folder) for folder in self.unprotected)

    def is_old(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> bool:
        try:
            mode = real.stat(path, dir_fd=dir_fd, follow_symlinks=follow).st_mode
        except OSError:
            return False
        if stat.S_IFMT(mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False  # a terminal, a pipe or a socket
        if self.has("new", path, dir_fd, follow):
            return False
        return dir_fd is not None or self.is_protected(os.path.realpath(path) if follow else path)

    def made(self, path: Any) -> None:
        if self.is_protected(path):
            self.add("new", path)

    def reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """The path that holds what the script expects at `path`."""
        if isinstance(path, int):
            return path
        if self.has("deleted", path, dir_fd):
            raise _error(errno.ENOENT, path)
        for follow_link in {False, follow}:
            if self.has("copies", path, dir_fd, follow_link):
                return self.note("copies", path, dir_fd, follow_link)
        return path

    @contextlib.contextmanager
    def writing(self, path: Any, keep: bool, dir_fd: int | None = None) -> Iterator[Any]:
        """The path to write to in place of `path`. With `keep`, it starts with the old content."""
        if self.is_old(path, dir_fd, follow=True) and not os.path.isdir(path):
            copy = self.note("copies", path, dir_fd, follow=True)
            if keep and not os.path.exists(copy) and not self.has("deleted", path, dir_fd):
                shutil.copyfile(path, copy)
            self.drop("deleted", path, dir_fd)
            yield copy
            return
        is_ours = self.has("new", path, follow=True) or not os.access(path, os.F_OK, dir_fd=dir_fd)
        try:
            yield path
        finally:
            if is_ours and dir_fd is None and os.access(path, os.F_OK):
                self.made(os.path.realpath(path))

    def saver(self, save: Callable[..., Any], position: int, keep: bool = False) -> Any:
        """Wrap a function that writes, from C++ or Rust, to the path at this argument position."""
        return _with_path(save, position, partial(self.writing, keep=keep))

    def loader(self, load: Callable[..., Any]) -> Any:
        return _with_path(load, 0, lambda path: contextlib.nullcontext(self.reading(path)))

    def open_file(self, file: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("opener") is None and len(arguments) < 7:
            keywords["opener"] = partial(self.open, mode=0o666)
        return real.open_file(file, *arguments, **keywords)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return real.open(self.reading(path, dir_fd), flags, mode, dir_fd=dir_fd)
        if not flags & os.O_CREAT:
            self.stat(path, dir_fd=dir_fd)  # raises if the script has deleted it
        with self.writing(path, not flags & os.O_TRUNC, dir_fd) as target:
            if target is not path and not flags & os.O_EXCL:
                flags |= os.O_CREAT
            return real.open(target, flags, mode, dir_fd=dir_fd)

    def stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> Any:
        path = self.reading(path, dir_fd, follow_symlinks)
        return real.stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    def scandir(self, path: Any = None) -> Any:
        entries = real.scandir(path)
        if not real.listdir(f"{self.folder}/disk/deleted"):
            return entries
        dir_fd = path if isinstance(path, int) else None
        with entries:
            return Entries([e for e in entries if not self.has("deleted", e.path, dir_fd)])

    def listdir(self, path: Any = None) -> list[Any]:
        with self.scandir(path) as entries:
            return [entry.name for entry in entries]

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        if self.has("deleted", path, dir_fd):
            self.drop("deleted", path, dir_fd)
            return
        real.mkdir(path, mode, dir_fd=dir_fd)
        if dir_fd is None:
            self.made(path)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is None and self.listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        self.delete(real.rmdir, path, dir_fd)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.delete(real.remove, path, dir_fd)

    def delete(self, function: Callable[..., None], path: Any, dir_fd: int | None) -> None:
        self.stat(path, dir_fd=dir_fd, follow_symlinks=False)  # raises if it is gone
        if self.is_old(path, dir_fd):
            self.drop("copies", path, dir_fd)
            self.add("deleted", path, dir_fd)
        else:
            note = self.note("new", path, dir_fd)
            function(path, dir_fd=dir_fd)
            with contextlib.suppress(FileNotFoundError):
                real.remove(note)

    def rename(self, src: Any, dst: Any, **dir_fds: int | None) -> None:
        if any(dir_fd is not None for dir_fd in dir_fds.values()):
            raise _error(errno.ENOTSUP, src)
        if os.path.abspath(src) == os.path.abspath(dst):
            return
        is_folder = stat.S_ISDIR(self.stat(src, follow_symlinks=False).st_mode)
        if not self.is_protected(src) and not self.is_protected(dst):
            real.rename(src, dst)
        elif is_folder:
            os.makedirs(dst, exist_ok=True)
            for name in self.listdir(src):
                self.rename(os.path.join(src, name), os.path.join(dst, name))
            self.rmdir(src)
        elif self.has("new", src) and not self.is_old(dst):
            self.drop("new", src)
            real.rename(src, dst)
            self.made(dst)
        else:
            if not os.path.isdir(src):  # a link to a folder has no content to copy
                shutil.copyfile(src, dst)
            self.remove(src)

    def link(
        self, function: Callable[..., None], src: Any, dst: Any, *rest: Any, **kw: Any
    ) -> None:
        if self.has("deleted", dst):  # as when `latest` is pointed at a new run
            self.drop("deleted", dst)
        elif function is real.link and self.is_old(src, follow=True):
            # A hard link shares its inode, so the old file would count as new.
            with open(src, "rb") as source, open(dst, "xb") as target:
                shutil.copyfileobj(source, target)
        else:
            function(src, dst, *rest, **kw)
            self.made(dst)

    def finish(self) -> None:
        if os.getpid() == self.process:
            remove_new_files(self.folder)

    def exit(self, status: int) -> None:
        try:
            self.finish()
        finally:
            real._exit(status)


class Entries(contextlib.AbstractContextManager["Entries"]):
    """A list of entries that can be used like the result of `os.scandir`."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> "Entries":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self.entries)

    def close(self, *exception: object) -> None:
        """There is nothing to release."""

    __exit__ = close


def _map_old_files_privately(disk: Disk) -> None:
    """np.memmap opens a file for writing by default, which would copy a whole data set."""
    new: Any = np.memmap.__new__

    def memmap(
        cls: type, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *a: Any, **kw: Any
    ) -> Any:
        is_path = isinstance(filename, str | os.PathLike)
        if mode == "r+" and is_path and disk.is_old(disk.reading(filename), follow=True):
            mode = "c"  # writes stay in memory
        return new(cls, filename, dtype, mode, *a, **kw)

    np.memmap.__new__ = staticmethod(memmap)  # type: ignore[assignment,method-assign]


def _refuse_other_writes(disk: Disk) -> None:
    """Python reports every open, also one that gets around the patches, as io.FileIO does."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open":
            return
        path, _, flags = arguments
        if isinstance(path, int) or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        is_ours = sys._getframe(1).f_globals.get("__package__") == __package__
        if not is_ours and disk.is_old(path, follow=True):
            raise PermissionError(
                f"the doctor couldn't undo this write to {os.fsdecode(path)}. Fix: write it with "
                "open(), or skip the line for this check."
            )

    sys.addaudithook(audit)


def _download_caches() -> list[Path]:
    """Where Hugging Face and torch.hub keep their downloads, which are worth keeping."""
    home = os.getenv("HF_HOME") or os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface"
    caches = [torch.hub.get_dir()]
    for part in ("hub", "datasets", "modules", "xet"):
        caches.append(os.getenv(f"HF_{part.upper()}_CACHE") or f"{home}/{part}")
    folders = [Path(os.path.expanduser(cache)).resolve() for cache in caches]
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder)]


def _with_path(function: Callable[..., Any], position: int, redirect: Callable[..., Any]) -> Any:
    @wraps(function, updated=())
    def redirected(*arguments: Any, **keywords: Any) -> Any:
        values: dict[Any, Any] = {**dict(enumerate(arguments)), **keywords}
        key = next((k for k in (position, "f", "fname", "filename", "path") if k in values), None)
        if not isinstance(values.get(key), str | os.PathLike):
            return function(*arguments, **keywords)  # an open file
        with redirect(values[key]) as values[key]:
            arguments = tuple(values.pop(index) for index in range(len(arguments)))
            return function(*arguments, **values)

    return redirected


def _replace_everywhere(patches: dict[Any, Any]) -> None:
    """Modules that are loaded already hold their own references, such as `tarfile.bltn_open`."""
    by_id = {id(original): patch for original, patch in patches.items()}
    # The import system calls these three directly.
    modules = [m for name, m in sys.modules.items() if name not in ("posix", "nt", "_io")]
    owners: list[Any] = [module for module in modules if isinstance(module, ModuleType)]
    if sys.version_info < (3, 11):
        owners.append(pathlib._NormalAccessor)  # type: ignore[attr-defined]
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if id(value) in by_id:
                setattr(owner, name, by_id[id(value)])
    # shutil asks these sets what a function can do.
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        abilities.update([patch for original, patch in patches.items() if original in abilities])


def _inode(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}"


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)
