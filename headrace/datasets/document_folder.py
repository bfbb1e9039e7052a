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
# A folder with such files is a run or a model, which may have been written beside the documents.
_OUR_OUTPUT = (
    {"summary.json", "report.html"},
    {"run.json"},
    {"retraining.json"},
    {"config.json", "tokenizer_config.json"},
)
_DOCUMENTS_BESIDE_A_STRAY_SHARD = _MOST_STRAY_SHARDS = 10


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


def _built_in(path: str, named: str) -> str | None:
    """The folder of build output that a file lies in, unless the user has named that."""
    return next((each[1:] for each in _BUILD_OUTPUT if each in path and each not in f"{named}/"), None)


def _are_documents(named: str, files: list[File]) -> bool:
    """A site holds some JSON too, and a folder of shards some notes. What may be either is refused."""
    files = [file for file in files if not file_names.is_side_file(file.name) and not _built_in(file.path, named)]
    documents = [file for file in files if is_document(file.name)]
    shards = [x for x in files if not is_document(x.name) and (format_by_name(x.name) or "." not in x.name)]
    size, of_shards = (sum(file.size for file in each) for each in (documents, shards))
    if len(documents) > len(shards) and size >= of_shards and not any(map(_is_surely_a_shard, shards)):
        return True
    if shards and len(documents) >= _DOCUMENTS_BESIDE_A_STRAY_SHARD * len(shards) and 10 * size >= of_shards:
        raise SettingsError(
            f"{named} holds {counted(len(documents), 'document')}, and also {shards[0].path}, which may be a shard. "
            f"Choose with grain_file_type={DOCUMENTS} or "
            f"grain_file_type={format_by_name(shards[0].name) or 'tfrecord'}."
        )
    return False


class DocumentFolder:
    """It has the methods of a `DeliveredFolder`. `files` are all under `path`, or those that a pattern matches."""

    def __init__(self, path: str, files: list[File], cache: Cache, has_splits: bool = True) -> None:
        self.path, self._cache = path, cache
        self._ignored = collections.Counter[str]()
        self._splits: dict[str, list[File]] = {TRAIN: []}
        for file in files:
            built = _built_in(file.path, path)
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
        """None for a folder of shards, of which it lists no more than it takes to meet a few."""
        if wanted not in (None, DOCUMENTS):
            return None

        def unless_ours(folder: str) -> storage.Listing:
            listing = list_folder(folder)
            is_ours = folder != path and any(each <= {file.name for file in listing.files} for each in _OUR_OUTPUT)
            return storage.Listing([], []) if is_ours else listing

        files, shards = [], 0
        for file in walk(path, unless_ours):
            shards += not wanted and _is_surely_a_shard(file) and not _built_in(file.path, path)
            if shards > _MOST_STRAY_SHARDS or (shards and file.name == file_names.METADATA_FILE):
                return None
            files.append(file)
        return cls(path, files, cache) if files and (wanted or _are_documents(path, files)) else None

    @classmethod
    def matching(
        cls, pattern: str, files: list[File], wanted: FileFormat | None, cache: Cache
    ) -> "DocumentFolder | None":
        if wanted == DOCUMENTS or (
            not wanted and (all(is_document(x.name) for x in files) or _are_documents(pattern, files))
        ):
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
        notes = [f"Ignored in {self.path}, as they are no documents: {files}, of {listed(kinds)}."] if kinds else []
        if TEST in self._splits:
            notes.append(f"The folders in {self.path} are named as splits, so its {TEST} split is not trained on.")
        return notes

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
