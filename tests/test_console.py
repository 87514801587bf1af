import json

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
