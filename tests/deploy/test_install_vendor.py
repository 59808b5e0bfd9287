"""`tbe-ops install`, on a folder laid out like CANN's."""

import ctypes
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_cann import FakeCann, fake_package, forget_cann, loadable_package, snapshot

from tbe_ops.deploy import install
from tbe_ops.deploy.package import LIBRARIES, ops_info_path


@pytest.fixture
def cann(monkeypatch, tmp_path):
    return FakeCann(monkeypatch, tmp_path)


@pytest.fixture
def package(tmp_path):
    return fake_package(tmp_path / "算子 package")


def doctor_on_package(cli):
    return json.loads(cli("doctor", "--json")[1])["package"]


def with_other_vendors(cann, config=b"load_priority=first,second\n"):
    (cann.vendors / "first").mkdir(parents=True)
    (cann.vendors / "first/kernel.py").write_text("theirs")
    (cann.vendors / "config.ini").write_bytes(config)
    return cann.vendors / "config.ini"


@pytest.mark.parametrize("up", ["../..", "..", "."])
def test_install_is_repeatable_and_reversible(cli, cann, package, up):
    config = with_other_vendors(cann)
    before = snapshot(cann.vendors)
    for _ in range(2):
        status, out, _ = cli("install", "--from", package / up, "--json")
        assert status == 0 and json.loads(out)["load_priority"] == ["tbe_ops", "first", "second"]
        assert snapshot(cann.vendors / "tbe_ops") == snapshot(package)
        assert config.read_bytes() == b"load_priority=tbe_ops,first,second\n"
    for said in ("Removed", "Nothing is installed"):
        status, out, _ = cli("install", "--uninstall")
        assert status == 0 and said in out and snapshot(cann.vendors) == before


def test_install_builds_a_package_with_the_toolkit(cli, cann, monkeypatch):
    monkeypatch.setattr(
        "tbe_ops.deploy.package.write_package", lambda directory, toolkit: fake_package(directory, toolkit.name)
    )
    assert cli("install")[0] == 0
    assert {(cann.vendors / "tbe_ops" / library).read_text() for library in LIBRARIES} == {cann.home.name}
    assert cli("install", "--uninstall")[0] == 0 and not snapshot(cann.vendors)


@pytest.mark.parametrize("has_renameat2", [True, False])
def test_an_upgrade_drops_old_files_and_keeps_the_order(cli, cann, package, monkeypatch, has_renameat2):
    if not has_renameat2:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    config = with_other_vendors(cann, b"load_priority=first,tbe_ops\n")
    (fake_package(cann.home / "opp", "old") / "stale.py").touch()
    (cann.vendors / ".tbe_ops.partial/new").mkdir(parents=True)  # left by a killed installer
    assert cli("install", "--from", package)[0] == 0
    assert snapshot(cann.vendors / "tbe_ops") == snapshot(package)
    assert config.read_text() == "load_priority=first,tbe_ops\n"
    assert sorted(os.listdir(cann.vendors)) == ["config.ini", "first", "tbe_ops"]


@pytest.mark.parametrize("step", ["shutil.copyfile", "tbe_ops.deploy.install.write_priority"])
@pytest.mark.parametrize("is_upgrade", [False, True])
def test_a_full_disk_changes_nothing(cli, cann, package, monkeypatch, step, is_upgrade):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    with_other_vendors(cann)
    if is_upgrade:
        fake_package(cann.home / "opp", "old")
    before = snapshot(cann.vendors)
    monkeypatch.setattr(step, fail)
    status, _, err = cli("install", "--from", package)
    assert status == 1 and "No space left" in err and snapshot(cann.vendors) == before


def test_installers_at_once_leave_one_whole_package(cann, tmp_path):
    packages = [fake_package(tmp_path / str(index), str(index)) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda package: install.install_package(package, cann.home / "opp"), packages))
    assert snapshot(cann.vendors / "tbe_ops") in map(snapshot, packages)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (b"\xef\xbb\xbfload_priority=a,b\r\n", b"load_priority=tbe_ops,a,b\n"),
        (b'  load_priority = "a , b,"  # ours', b"load_priority=tbe_ops,a,b\n# ours\n"),
        (b"# top\nload_priority=a ; first\n", b"load_priority=tbe_ops,a\n; first\n# top\n"),
        ("load_priority=a,b\r\n".encode("utf-16"), b"load_priority=tbe_ops,a,b\n"),
        (b"load_priority=tbe_ops_old\n", b"load_priority=tbe_ops,tbe_ops_old\n"),
        (b"load_priority=\n", b"load_priority=tbe_ops\n"),
        (b"# ours\r\n\r\nload_priority=a\r\n# end", b"load_priority=tbe_ops,a\n# ours\n\n# end\n"),
        (b"[vendors]\nload_priority=a,tbe_ops\n", b"load_priority=a,tbe_ops\n[vendors]\n"),
        (b"#load_priority=a\n", b"load_priority=tbe_ops\n#load_priority=a\n"),
        (b"load_priority=a\n# \xcb\xe3\xd7\xd3\n", b"load_priority=tbe_ops,a\n# \xcb\xe3\xd7\xd3\n"),
    ],
)
def test_config_as_people_write_it(cli, cann, package, written, expected):
    config = with_other_vendors(cann, written)
    assert cli("install", "--from", package)[0] == 0 and config.read_bytes() == expected


@pytest.mark.parametrize(
    "written",
    [b"load_priority=a\nload_priority=b\n", "load_priority\uff1da\n".encode(), b"load_priority=a;b\n", b"l\0o\0"],
)
def test_an_ambiguous_config_is_left_alone(cli, cann, package, written):
    with_other_vendors(cann, written)
    before = snapshot(cann.vendors)
    status, _, err = cli("install", "--from", package)
    assert status == 2 and "config.ini" in err and snapshot(cann.vendors) == before


@pytest.mark.parametrize(
    ("written", "fault"),
    [
        (b"\xef\xbb\xbfload_priority=a,tbe_ops\r\n", None),
        (b" load_priority = a , tbe_ops , \n# note\n", None),
        (b"load_priority=tbe_ops,a # note", None),
        (b"# note\nload_priority=tbe_ops\n", "not on line 1"),
        (b"\nload_priority=tbe_ops\n", "not on line 1"),
        (b"#load_priority=a\nload_priority=tbe_ops\n", "not on line 1"),
        (b"#load_priority=tbe_ops\n", "omits tbe_ops"),
        (b"load_priority=a,tbe_ops # note\n", "no comment"),
        (b"load_priority=tbe_ops,a # b=c\n", "no comment"),
        (b'load_priority="tbe_ops"\n', "no quotes"),
        (b"LOAD_PRIORITY=tbe_ops\n", "lower-case"),
        (b"load_priority: tbe_ops\n", "load_priority=first,second"),
        (b"load_priority=tbe_ops\r# note\r", "LF or CRLF"),
        ("load_priority=tbe_ops\r\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_installed_means_that_cann_can_read_the_config(cli, cann, package, written, fault):
    fake_package(cann.home / "opp")
    with_other_vendors(cann, written)
    found = doctor_on_package(cli)
    assert found["installed"] if fault is None else fault in found["reason"]
    assert cli("install", "--from", package)[0] == 0 and doctor_on_package(cli)["installed"]


def test_uninstalling_leaves_no_comment_on_line_1(cli, cann, package):
    config = with_other_vendors(cann, b"load_priority=tbe_ops\n# note\n")
    assert cli("install", "--uninstall")[0] == 0 and config.read_bytes() == b"load_priority=\n# note\n"


@pytest.mark.parametrize("file", ["", "notes.txt", "op_impl/ai_core/tbe/tbe_ops_impl/dynamic/their_op.py"])
def test_anothers_folder_of_our_name_is_left_alone(cli, cann, package, file):
    with_other_vendors(cann, b"load_priority=first,tbe_ops\n")
    theirs = cann.vendors / "tbe_ops"
    files = {theirs / file: "theirs"}
    if file.endswith(".py"):  # as Huawei's own project template lays a vendor out
        files[ops_info_path(theirs, "Ascend910B")] = '{"FusedRmsNorm": {}}'
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    before = snapshot(cann.vendors)
    for command in (["install"], ["install", "--from", package], ["install", "--uninstall"]):
        status, _, err = cli(*command)
        assert status == 2 and "not a package of tbe-ops" in err and snapshot(cann.vendors) == before
    assert cli("package", "-o", cann.home / "opp", "--sources-only")[0] == 2 and snapshot(cann.vendors) == before
    assert not doctor_on_package(cli)["installed"]


@pytest.mark.parametrize("lost", ["src", "op_impl"])
def test_a_damaged_package_of_ours_is_replaced(cli, cann, package, lost):
    shutil.rmtree(loadable_package(cann.home / "opp") / lost)
    assert cli("install", "--from", package)[0] == 0 and snapshot(cann.vendors / "tbe_ops") == snapshot(package)


@pytest.mark.parametrize(
    ("folder", "entry", "fault"),
    [
        ("a-1.0/tbe_ops", "{}/a-1.0/tbe_ops/", None),
        ("a/tbe_ops", "a/tbe_ops", "not an absolute path"),
        ("a/tbe_ops", "~/a/tbe_ops", "'~'"),
        ("a/tbe_ops", "/other: {}/a/tbe_ops", "' '"),
        ("a/tbe_ops", "{}/a/../a/tbe_ops", "'..'"),
        ("a/tbe_ops", "{}//a/tbe_ops", "'//'"),
        ("a/tbe_ops", "{}/a/tbe_ops/.", "does not end in /tbe_ops"),
        ("算子/tbe_ops", "{}/算子/tbe_ops", "'算'"),
        ("not-built-in/tbe_ops", "{}/not-built-in/tbe_ops", "'built-in'"),
        ("a/tbe_ops_v2", "{}/a/tbe_ops_v2", "does not end in /tbe_ops"),
    ],
)
def test_an_entry_that_cann_cannot_use_is_explained(cli, cann, package, tmp_path, monkeypatch, folder, entry, fault):
    shutil.copytree(package, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", entry.format(tmp_path))
    status, _, warning = cli("install", "--from", package)
    assert status == 0 and (fault or "instead") in warning
    found = doctor_on_package(cli)
    assert found["path"] == str(tmp_path / folder) if fault is None else fault in found["reason"]


def test_an_entry_above_the_package_is_explained(cli, cann, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", str(fake_package(tmp_path / "out").parents[1]))
    assert "No entry of ASCEND_CUSTOM_OPP_PATH" in doctor_on_package(cli)["reason"]


def test_a_link_stays_a_link(cli, cann, package):
    (package / "link.so").symlink_to(LIBRARIES[0])
    assert cli("install", "--from", package)[0] == 0
    assert os.readlink(cann.vendors / "tbe_ops/link.so") == LIBRARIES[0]


def test_other_users_can_read_it_whatever_the_umask(cli, cann, package):
    previous = os.umask(0o077)
    try:
        assert cli("install", "--from", package)[0] == 0
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (cann.vendors, *cann.vendors.rglob("*"))} == {0o644, 0o755}


def test_only_a_built_package_is_installed(cli, cann, package, tmp_path):
    library = LIBRARIES[0]
    (package / library).unlink()
    for source, said in ((package, library), (tmp_path, "holds no vendors/tbe_ops")):
        status, _, err = cli("install", "--from", source)
        assert status == 2 and said in err and not cann.vendors.exists()


def test_nothing_is_installed_that_could_not_be_removed(cli, cann, package):
    shutil.rmtree(package / "src")
    status, _, err = cli("install", "--from", package)
    assert status == 2 and "of ours" in err and not cann.vendors.exists()


def test_doctor_says_which_copy_cann_would_load(cli, cann, tmp_path, monkeypatch):
    def found():
        return doctor_on_package(cli)

    package = fake_package(tmp_path / "plain")
    assert not found()["installed"]
    cli("install", "--from", package)
    assert found() == {"installed": True, "path": str(cann.vendors / "tbe_ops")}
    (cann.vendors / "config.ini").write_text("load_priority=other\n")
    assert "omits tbe_ops" in found()["reason"]
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", f"/absent:{package}:")
    assert found()["path"] == str(package)
    assert f"will load {package} instead" in cli("install", "--from", package)[2]


@pytest.mark.parametrize("command", [["install"], ["install", "--uninstall"], ["check", "rope", "--backend", "npu"]])
def test_without_a_toolkit_the_command_says_what_is_missing(cli, monkeypatch, tmp_path, command):
    forget_cann(monkeypatch, tmp_path)
    status, out, _ = cli(*command, "--json")
    assert status == 1 and "no CANN toolkit found: ASCEND_HOME_PATH" in json.loads(out)["error"]


def test_a_wrong_variable_is_named(cli, cann):
    shutil.rmtree(cann.home / "opp")
    status, _, err = cli("install")
    assert status == 1 and f"ASCEND_HOME_PATH points to {cann.home}" in err


def test_uninstalling_from_a_mistyped_folder_is_no_success(cli, cann, monkeypatch):
    monkeypatch.setenv("ASCEND_OPP_PATH", str(cann.home / "op"))
    status, _, err = cli("install", "--uninstall")
    assert status == 1 and "ASCEND_OPP_PATH must name" in err
