import json
from unittest import mock

from trtcmp._util import console

NAME = "a\x1b[2J\r\u202e\nPASS"


def test_a_name_can_neither_drive_the_terminal_nor_start_a_message(capsys):
    for report in (console.say, console.warn, console.print_error):
        report(NAME)
        assert capsys.readouterr().err.endswith("a\\x1b[2J\\r\\u202e\n  PASS\n")
    console.show(console.table([["name"], [NAME]]))
    assert capsys.readouterr().out == "name\na\\x1b[2J\\r\\u202e\\nPASS\n"


def test_ordinary_text_is_left_alone():
    assert console.printable("猫\tcafé 👩\u200d🚀\n") == "猫\tcafé 👩\u200d🚀\n"


def test_json_keeps_its_meaning():
    shown = console.printable(json.dumps(f"{NAME}\x7f\x9b", ensure_ascii=False))
    assert shown.isprintable() and json.loads(shown) == f"{NAME}\x7f\x9b"


def test_a_log_gets_the_time_left_of_slow_work_only(monkeypatch, capsys):
    clock = mock.Mock(monotonic=lambda: now_s)
    monkeypatch.setattr(console, "time", clock)
    for piece_s, expected in ((0.1, ""), (40, "Work: 2/4, about 80 s left\nWork: 3/4, about 40 s left\n")):
        now_s = 0
        for _ in console.counted("Work", range(4)):
            now_s += piece_s
        assert capsys.readouterr().err == expected
