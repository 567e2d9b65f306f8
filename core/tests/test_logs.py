import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import LogChunk, LogRequest
from oarlock._cli.log_printer import LogPrinter
from oarlock._files import logs


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("ab\n", max_size=60).map(str.encode), st.integers(1, 5), st.integers(1, 7))
def test_pages_of_lines_tile_the_log_from_either_end(data, lines, block):
    whole = data.splitlines(keepends=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK", block)
        for position in ("begin", "end"):
            cursor, left = None, whole
            while True:
                request = LogRequest(replica="r", position=position, cursor=cursor, lines=lines)
                page = logs.page_of(data, request)
                if position == "begin":
                    expected, left, cursor = left[:lines], left[lines:], page.end
                else:
                    expected, left, cursor = left[-lines:], left[:-lines], page.start
                assert (page.data, page.has_next_page) == (b"".join(expected), bool(left))
                if not left:
                    break


def test_head_tail_and_pages(oarlock):
    job = oarlock.client.run({"roles": {"w": {"command": "seq 600000"}}}).id

    def lines(*flags):
        return [int(line) for line in oarlock("logs", job, *flags).stdout.split()]

    assert lines("--tail", 2) == [599999, 600000]
    assert lines("--tail", 2, "--page", 2) == [599997, 599998]
    assert lines("--head", 2, "--page", 250000) == [499999, 500000]
    assert lines("--tail", 400000) == list(range(200001, 600001))
    assert lines("--tail", 0) == lines("--tail", 10**6, "--page", 2) == []
    assert lines("--tail", 1, "-f") == [600000]


def test_a_gigabyte_without_a_newline_is_capped_and_its_end_is_kept(oarlock):
    oarlock.configure('log_max_size = "4Mi"')
    command = "head -c 1073741824 /dev/zero; printf '\\nthe end\\n'; exit 1"
    info = oarlock.client.run({"roles": {"w": {"command": command}}})
    assert info.reason == "w-0 exited with code 1; its last output was: the end"
    assert sum(file.stat().st_size for file in oarlock.home.rglob("log.*")) <= 4 << 20
    assert oarlock("logs", info.id, "--tail", 1).stdout == "the end\n"
    first = oarlock.client.read_log(info.id, LogRequest(replica="w-0"))
    assert (first.truncated, first.start > 1000 << 20) == (True, True)
    assert "rotated away" in oarlock("logs", info.id).stderr


def test_follow_prints_lines_as_they_come(oarlock):
    command = "echo one; until [ -e go ]; do sleep 0.01; done; printf 'caf\\303\\251 \\377'"
    follower = oarlock.start("logs", "-f", oarlock.submit("--", "sh", "-c", command))
    assert follower.stdout.readline() == "one\n"
    oarlock.write("go", "")
    assert (follower.stdout.read(), follower.wait()) == ("caf\u00e9 \ufffd\n", 0)


def test_replicas_lines_never_mix_and_a_progress_bar_leaves_its_last_state():
    printer = LogPrinter(out := io.StringIO(), labelled=True)
    for replica, data in (
        ("a", b"caf\xc3"),
        ("b", b"\r 10%\r 50%"),
        ("a", b"\xa9\r"),
        ("b", b"\r100%\n\xff"),
        ("a", b"\n"),
    ):
        printer.write(LogChunk(replica=replica, attempt=1, data=data))
    printer.finish()
    assert out.getvalue() == "[b] 100%\n[a] caf\u00e9\n[b] \ufffd\n"
