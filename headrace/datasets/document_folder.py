"""A folder or a pattern of documents, a file each: whether it is one, its splits, and its files as bundles."""

import collections
import re
from collections.abc import Collection, Iterator, Sequence

import xxhash

from headrace import storage
from headrace.cache import Cache
from headrace.datasets import file_names
from headrace.datasets.file_names import TEST, TRAIN, VALIDATION
from headrace.datasets.manifest import Shard, Source
from headrace.datasets.tfds_folder import ListedShard, ListedSplit
from headrace.errors import SettingsError, counted, listed
from headrace.formats import DOCUMENTS, format_by_name
from headrace.formats.compression import cache_of
from headrace.formats.document_text import is_document, is_page, require_html_reader
from headrace.formats.documents import Member, is_packed, members_of, write_bundle
from headrace.formats.interface import FileFormat
from headrace.parallel import map_in_threads
from headrace.schema import Stored
from headrace.storage import File
from headrace.storage.patterns import ListFolder, walk

_FILES_A_BUNDLE, _MOST_BUNDLE_BYTES = 256, 256 << 20
_BUILD_OUTPUT = ("/_sources/", "/node_modules/")  # Sphinx's copy of each page's source, and other people's READMEs


class _Latest(Stored):
    """The bundles of a folder when it was last listed, each with its first and last file."""

    bundles: tuple[tuple[str, str, str], ...] = ()


def _cut(members: Sequence[Member], root: str) -> Iterator[Sequence[Member]]:
    """A file's own name says whether a bundle ends with it, so a change leaves the other bundles as they are."""
    start = size = 0
    for stop, member in enumerate(members, 1):
        size += member.size
        name = member.path.removeprefix(root).encode(errors="surrogateescape")
        if not xxhash.xxh3_64_intdigest(name) % _FILES_A_BUNDLE or size >= _MOST_BUNDLE_BYTES or stop == len(members):
            yield members[start:stop]
            start, size = stop, 0


def _bundles(files: list[File], root: str, name: str, cache: Cache) -> list[File]:
    members = [Member(*file, storage.change_time(file)) for file in sorted(files)]
    entry = cache.entry("document-folders", 1, ascii(root), name)
    latest = entry.load(_Latest) or _Latest()

    def written(part: Sequence[Member]) -> tuple[File, list[tuple[str, str, str]]]:
        first, last = (each.path.encode(errors="replace").decode() for each in (part[0], part[-1]))
        earlier = [each for each in latest.bundles if each[0] <= last and first <= each[1] and is_packed(each[2])]
        file = write_bundle(part, cache, (path for _, _, path in earlier))
        return file, [(first, last, file.path), *([] if is_packed(file.path) else earlier)]

    found = map_in_threads(written, [*_cut(members, root)], storage.threads_for(cache.folder))
    now = _Latest(bundles=tuple(dict.fromkeys(each for _, to_keep in found for each in to_keep)))
    if now != latest:
        entry.save(now)
    return [file for file, _ in found]


def _is_surely_a_shard(file: File) -> bool:
    is_named_so = format_by_name(file.name) and ".json." not in f"{file.name.lower()}." and not is_document(file.name)
    return bool(is_named_so and not file_names.LEFTOVER.fullmatch(file.name)) or file.name == file_names.METADATA_FILE


def _are_mostly_documents(files: list[File]) -> bool:
    """A site holds some JSON too, and a folder of shards some notes."""
    files = [file for file in files if not file_names.is_side_file(file.name)]
    documents = [file for file in files if is_document(file.name)]
    shards = [file for file in files if format_by_name(file.name) or "." not in file.name]
    sizes = [sum(file.size for file in each) for each in (documents, shards)]
    return len(documents) > len(shards) and sizes[0] >= sizes[1]


class DocumentFolder:
    """It has the methods of a `DeliveredFolder`. `files` are all under `path`, or those that a pattern matches."""

    def __init__(self, path: str, files: list[File], cache: Cache, has_splits: bool = True) -> None:
        self.path, self._cache = path, cache
        self._ignored = collections.Counter[str]()
        self._splits: dict[str, list[File]] = {TRAIN: []}
        for file in files:
            built = next((each[1:] for each in _BUILD_OUTPUT if has_splits and each in file.path[len(path) :]), None)
            if is_document(file.name) and not file.name.startswith(".") and not built:
                self._splits[TRAIN].append(file)
            elif not file.name.startswith("."):
                self._ignored[built or (f".{file.name.rpartition('.')[2]}" if "." in file.name else "no suffix")] += 1
        if not self._splits[TRAIN]:
            raise SettingsError(f"{path} holds no Markdown, text, reStructuredText or HTML. {' '.join(self.notes())}")
        if page := next((file for file in self._splits[TRAIN] if is_page(file.name)), None):
            require_html_reader(page.path)
        if has_splits:
            self._split_by_top_folder()

    def _split_by_top_folder(self) -> None:
        """Only where nothing else is there: in a manual, `testing` and `training` are chapters."""
        by_split: dict[str | None, list[File]] = collections.defaultdict(list)
        for file in self._splits[TRAIN]:
            top, slash, _ = file.path.removeprefix(f"{self.path}/").partition("/")
            if slash or not file_names.is_side_file(top):
                by_split[file_names.usual_split(top) if slash and file_names.is_split_name(top) else None].append(file)
        if TRAIN in by_split and None not in by_split:
            self._splits = {str(name): files for name, files in by_split.items()}

    @classmethod
    def at(
        cls, path: str, wanted: FileFormat | None, cache: Cache, list_folder: ListFolder = storage.list_folder
    ) -> "DocumentFolder | None":
        """None for a folder of shards, of which it lists no more than it takes to meet one."""
        if wanted not in (None, DOCUMENTS):
            return None
        files = []
        for file in walk(path, list_folder):
            if not wanted and _is_surely_a_shard(file):
                return None
            files.append(file)
        return cls(path, files, cache) if files and (wanted or _are_mostly_documents(files)) else None

    @classmethod
    def matching(
        cls, pattern: str, files: list[File], wanted: FileFormat | None, cache: Cache
    ) -> "DocumentFolder | None":
        are_documents = all(is_document(file.name) for file in files) or _are_mostly_documents(files)
        if wanted == DOCUMENTS or (not wanted and are_documents and not any(map(_is_surely_a_shard, files))):
            return cls(pattern, files, cache, has_splits=False)
        return None

    @property
    def split_names(self) -> list[str]:
        return [*self._splits]

    def usual_name(self, split: str) -> str | None:
        return split if split in self._splits else None

    def best_split(self, for_training: bool) -> str:
        return next(each for each in (VALIDATION, TEST, TRAIN)[2 * for_training :] if each in self._splits)

    def notes(self) -> list[str]:
        kinds = [f"{kind} ({count:,})" for kind, count in self._ignored.most_common()]
        files = counted(self._ignored.total(), "file")
        return [f"Ignored in {self.path}, as they are no documents: {files}, of {listed(kinds)}."] if kinds else []

    def others_note(self, split: str) -> list[str]:
        others = [name for name in self._splits if name != split]
        return [f"{self.path} stands for its {split} split. Left out: {listed(others)}."] if others else []

    def split(self, name: str, wanted: FileFormat | None) -> ListedSplit:
        if name not in self._splits:
            raise SettingsError(f"{self.path} has no split {name!r}. It has: {listed(self.split_names)}.")
        root = re.split(r"[^/]*[*?\[]", self.path)[0].rstrip("/")  # of a pattern, the folder that it names outright
        bundles = _bundles(self._splits[name], root, f"{name} {self.path!a}", self._cache)
        return ListedSplit(DOCUMENTS, [ListedShard(each.path, each, len(members_of(each.path))) for each in bundles])


def _selected(bundle: Shard) -> list[Member]:
    return members_of(bundle.file.path)[slice(*bundle.slice or (None,))]


def with_sizes(source: Source) -> Source:
    """A bundle's own file is only a list."""
    sized = (shard.replace(bundled_bytes=sum(each.size for each in _selected(shard))) for shard in source.shards)
    return source.replace(shards=tuple(sized)) if source.format == DOCUMENTS else source


def without_files(source: Source, paths: Collection[str]) -> Source:
    def without(shard: Shard) -> Shard | None:
        files = _selected(shard)
        kept = [each for each in files if each.path not in paths]
        if len(kept) == len(files):
            return shard
        return (
            Shard(file=write_bundle(kept, cache_of(shard.file), [shard.file.path]), records=len(kept)) if kept else None
        )

    if source.format != DOCUMENTS or not paths:
        return source
    shards = tuple(filter(None, map(without, source.shards)))
    return source if shards == source.shards else with_sizes(source.replace(shards=shards))
