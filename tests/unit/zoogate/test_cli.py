from zoogate.cli import print_table
from zoogate.formatting import format_count


def test_table_aligns_integers_right_and_escapes_control_characters(capsys):
    print_table(["name", "queries", "active"], [["a\nb", 12_000, True], [None, 7, False]])
    assert capsys.readouterr().out.splitlines() == [
        "name    queries  active",
        r"'a\nb'   12,000  yes",
        "-             7  no",
    ]


def test_count_agrees_with_its_noun():
    assert [format_count(count, "image") for count in (0, 1, 1000)] == ["0 images", "1 image", "1,000 images"]
    assert format_count(2, "query", "queries") == "2 queries"
