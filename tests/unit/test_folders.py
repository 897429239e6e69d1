import io
import os
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator import TreecastError, UsageError, packing
from coordinator.packing import Folder
from tests.folders import read_model, write_tree
from treecast_core.errors import Untrusted
from treecast_core.relay.content import folders, sources
from treecast_core.relay.content.manifest import Entry, EntryKind, Manifest

FILE, FOLDER = EntryKind.FILE, EntryKind.FOLDER
names = st.sampled_from(["a", "A", "a b", "é", "-x", ".hidden", "run.sh", "a\\b"])
trees = st.dictionaries(
    st.tuples(st.lists(st.sampled_from(["d", "e"]), max_size=3), names).map(lambda each: "/".join([*each[0], each[1]])),
    st.none() | st.binary(max_size=40),
    max_size=8,
)


def manifest(*entries):
    return Manifest(zlib.compress(Manifest.encode([Entry(*entry) for entry in entries])))


def packed(path):
    folder, stream = Folder(path, path / "no keys"), io.BytesIO()
    folder.write_stream(stream)
    return Manifest(folder.manifest), stream.getvalue()


@given(trees, trees, st.integers(1, 50))
def test_a_folder_arrives_whole_from_chunks_in_any_order_over_whatever_was_there(tmp_path_factory, tree, before, size):
    home = tmp_path_factory.mktemp("folder")
    listed, stream = packed(write_tree(home / "source", tree))

    folders.lay_out(write_tree(home / "copy", before), listed)
    for offset in reversed(range(0, len(stream), size)):
        folders.write(home / "copy", listed, offset, stream[offset : offset + size])

    for entry in listed:
        (home / "copy" / entry.path.decode()).chmod(0o644 if entry.kind == FILE else 0o755)
    assert read_model(home / "copy") == tree
    assert b"".join(sources.blocks(home / "copy", listed, size)) == stream
    assert len(stream) == listed.size


@pytest.mark.parametrize(
    "entries",
    [
        *([(path, FILE)] for path in (b"..", b"../x", b"/x", b"/etc/x", b"", b".", b"x/", b"a/b", b"a\nb", b"\xff")),
        [(b"a", FOLDER), (b"a/..", FOLDER)],
        [(b"a", FOLDER), (b"a//b", FILE)],
        [(b"a", FILE), (b"a/b", FILE)],
        [(b"a", FILE), (b"a", FOLDER)],
        [(b"a\0b", FILE)],
        [(b"a", 3)],
        [(b"a", FOLDER, 5)],
        [(b"a", FILE, -1)],
        [(b"a" * 256, FILE)],
        [(b"/".join([b"a"] * depth), FOLDER) for depth in range(1, 34)],
    ],
)
def test_no_manifest_names_a_path_outside_its_folder_or_twice(entries):
    with pytest.raises(Untrusted):
        manifest(*entries)


@given(st.binary(max_size=60), st.binary(max_size=4), st.lists(st.integers(0, 99), max_size=4))
def test_any_columns_give_plain_paths_or_a_refusal(paths, kinds, sizes):
    try:
        parsed = Manifest(zlib.compress(msgspec.msgpack.encode((paths, kinds, sizes))))
    except Untrusted:
        return
    assert all(os.path.normpath(b"/top/" + entry.path) == b"/top/" + entry.path for entry in parsed)


def test_a_manifest_that_inflates_past_its_limit_or_has_a_stowaway_is_refused():
    for data in (zlib.compress(bytes(20 << 20)), manifest((b"a", FILE)).compressed + b"x", b""):
        with pytest.raises(Untrusted):
            Manifest(data)


def test_laying_out_writes_through_no_link(tmp_path):
    outside = write_tree(tmp_path / "outside", {"f": b"theirs", "g": b"theirs"})
    (root := tmp_path / "model").mkdir()
    (root / "d").symlink_to(outside)
    (root / "soft").symlink_to(outside / "f")
    (root / "hard").hardlink_to(outside / "g")

    folders.lay_out(root, manifest((b"d", FOLDER), (b"d/f", FILE, 1), (b"hard", FILE, 1), (b"soft", FILE, 1)))

    assert read_model(outside) == {"f": b"theirs", "g": b"theirs"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: (root / "sub/up").symlink_to(".."), "sub/up.* makes a loop"),
        (lambda root: (root / "self").symlink_to("self"), "self.* a loop of links"),
        (lambda root: (root / "gone").symlink_to("nowhere"), "gone.* dangling link"),
        (lambda root: os.mkfifo(root / "pipe"), "pipe.* special file"),
        (lambda root: (root / "zero").symlink_to("/dev/zero"), "zero.* special file"),
        (lambda root: (root / "a\nb").touch(), "not plain UTF-8"),
        (lambda root: (root / os.fsdecode(b"\xff")).touch(), "not plain UTF-8"),
        (lambda root: (root / ("d/" * 33)).mkdir(parents=True), "limit of 32 levels"),
        (lambda root: (root / (("d" * 250 + "/") * 5)).mkdir(parents=True), "limit of 1024 bytes"),
        (lambda root: [(root / str(number)).touch() for number in range(50)], "limit of 50 files"),
        (lambda root: os.truncate(root / "sub/file", 33 << 30), "limit of 32 GiB"),
        (lambda root: (root / "c").symlink_to(root.parent / "c"), "model/c.* the fleet's keys"),
    ],
)
def test_a_folder_that_devices_could_not_store_is_refused_with_the_cause(tmp_path, monkeypatch, spoil, cause):
    monkeypatch.setattr(packing, "MAX_ENTRIES", 50)
    keys = write_tree(tmp_path / "c/keys", {"signing.key": b"secret"})
    spoil(root := write_tree(tmp_path / "model", {"sub/file": b"x"}))

    with pytest.raises(UsageError, match=cause):
        Folder(root, keys)


@pytest.mark.parametrize("change", [{"a": b"longer"}, {"a": b""}, {"new": b""}])
def test_a_folder_that_changes_while_it_is_read_gives_no_whole_stream(tmp_path, change):
    folder, stream = Folder(write_tree(tmp_path, {"a": b"old", "b": b"old"}), tmp_path / "no keys"), io.BytesIO()
    write_tree(tmp_path, change)

    with pytest.raises(TreecastError, match="changed while it was read"):
        folder.write_stream(stream)
    assert stream.tell() < Manifest(folder.manifest).size
