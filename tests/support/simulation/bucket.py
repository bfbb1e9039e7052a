"""A bucket in memory, behind Headrace's storage functions."""

import collections
import itertools

from headrace.storage import File, Listing


class MemoryBucket:
    """`call` carries out each request, and may delay it, refuse it or lose its answer."""

    def __init__(self, call):
        self._call, self._stamps = call, itertools.count()
        self._files, self._folders = collections.defaultdict(dict), collections.defaultdict(set)

    def _entry(self, path):
        return self._files[path.rpartition("/")[0]].get(path, (None, None))

    def _put(self, path, content):
        folder = path.rpartition("/")[0]
        is_new = not self._files[folder]
        self._files[folder][path] = File(path, len(content), str(next(self._stamps))), content
        while is_new and folder != "gs:/":
            folder, _, name = folder.rpartition("/")
            self._folders[folder].add(name)
        return True

    def list_folder(self, folder):
        return self._call(lambda: Listing([file for file, _ in self._files[folder].values()], [*self._folders[folder]]))

    def stat(self, path):
        return self._call(lambda: self._entry(path)[0])

    def read(self, path):
        if (content := self._call(lambda: self._entry(path)[1])) is None:
            raise FileNotFoundError(path)
        return content

    def read_from(self, path, offset, most):
        return (self._call(lambda: self._entry(path)[1]) or b"")[offset:][:most]

    def write(self, path, content):
        self._call(lambda: self._put(path, content))

    def create(self, path, content):
        return self._call(lambda: not self._entry(path)[0] and self._put(path, content))
