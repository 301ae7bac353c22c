import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attack_client.data import open_dataset
from tests.support.input_errors import raises_error
from zoogate.model_card import ModelCard

FILES = ("images/b.png", "images/a a.png", "images/c.png")
STANDARD_CSV = "file,label,target\nb.png,2,0\na a.png,1,\nc.png,0,3\n"


@pytest.fixture
def open_csv(tmp_path, card, save_images):
    save_images(*FILES)

    def open_csv(text, model=card):
        (tmp_path / "Labels.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_dataset(tmp_path, model)

    return open_csv


def get_contents(dataset):
    return dataset.files, dataset.labels.tolist(), dataset.targets.tolist()


@pytest.mark.parametrize(
    "text",
    [
        STANDARD_CSV,
        STANDARD_CSV.replace("\n", "\r"),
        STANDARD_CSV.replace(",", " , "),
        STANDARD_CSV.replace("\n", ",,\n"),
        STANDARD_CSV.replace(".png", ""),
        STANDARD_CSV.replace("a a", "a\u00a0a"),
        STANDARD_CSV.replace("b.png", ".\\images\\B.PNG"),
        STANDARD_CSV.replace("2,0", "2.0,0.00e+00"),
        STANDARD_CSV.replace("1,\n", "Sea-Lion,NA\n"),
        STANDARD_CSV.replace("1,\n", "1\n"),
        STANDARD_CSV.replace(",", ";").replace("2;", "2,0;"),
        STANDARD_CSV.replace("c.png", "file,label,target\nc.png"),
        STANDARD_CSV.replace("file,label,target", "ImageId,TrueLabel,TargetClass"),
        STANDARD_CSV.replace("file,label,target", "Bild,Klasse,target"),
        STANDARD_CSV.partition("\n")[2],
        "My labels\n" + STANDARD_CSV.partition("\n")[2],
        "Images, labels\nExported,2024\n\n" + STANDARD_CSV,
        "sep=;\n" + STANDARD_CSV.replace(",", ";"),
        ",file,class_name,label,target\n0,b.png,x,2,0\n1,a a.png,y,1,\n2,c.png,z,0,3",
    ],
)
def test_formatting_variants_give_the_same_rows(open_csv, text):
    assert get_contents(open_csv(text)) == (FILES, [2, 1, 0], [0, -1, 3])


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    delimiter=st.sampled_from(",;\t"),
    column_order=st.permutations(range(4)),
    convert_case=st.sampled_from([str.upper, str.title, str.lower]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    title=st.sampled_from([[], ["Labels"], ["Photos; first, rough pass", "", "", ""]]),
    empty_row=st.sampled_from([[], [""] * 4]),
    comment=st.text(st.sampled_from("aé1 ,;\t\"'\n"), max_size=8),
)
def test_combined_spreadsheet_variants_give_the_same_rows(
    open_csv, delimiter, column_order, convert_case, quoting, encoding, title, empty_row, comment
):
    rows = [[convert_case(word) for word in ("file", "label", "target", "comment")]]
    rows += [["b.png", "cat", 0, comment], ["a a.png", 1, "", ""], ["c.png", 0, "ant", comment]]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerow(title)
    for row in rows:
        writer.writerows([[row[column] for column in column_order], empty_row])
    assert get_contents(open_csv(text.getvalue().encode(encoding))) == (FILES, [2, 1, 0], [0, -1, 3])


@pytest.mark.parametrize(
    ("text", "code", "pattern"),
    [
        (STANDARD_CSV.replace("2,0", "4,0"), "class_out_of_range", "line 2: class 4.*1-based"),
        (STANDARD_CSV.replace("0,3", "0,9"), "class_out_of_range", "line 4: class 9"),
        (STANDARD_CSV.replace("2,0", "2.5,0"), "unknown_class", "line 2.*'2.5'"),
        (STANDARD_CSV.replace("2,0", ",0"), "empty_label", "line 2"),
        (STANDARD_CSV + "images/b.png,3,", "conflicting_labels", "line 5: images/b.png has label 3.* 2 on line 2"),
        (STANDARD_CSV + ",3,", "empty_file_name", "line 5"),
        (STANDARD_CSV + "../x.png,3,", "path_outside_directory", "line 5"),
        (STANDARD_CSV + "images/../../x.png,3,", "path_outside_directory", "line 5"),
        (STANDARD_CSV + "/x.png,3,", "path_outside_directory", "line 5"),
        (STANDARD_CSV + "C:\\x.png,3,", "path_outside_directory", "line 5"),
        (STANDARD_CSV + "x" * 300 + ".png,3,", "image_not_found", "line 5"),
        (STANDARD_CSV + "x\0.png,3,", "image_not_found", "line 5"),
        (STANDARD_CSV + "b.png,sea,lion,3", "invalid_csv", "line 5.*more cells"),
        ('file,label,note\nb.png,1,"oops\nc.png,2,\n', "invalid_csv", "line 2.*not closed"),
        ("file,label\nmissing,1\nb,2", "image_not_found", "line 2.*'missing'"),
        ("missing,1\nb,2", "image_not_found", "line 1.*'missing'"),
        ("missing,cat\nb,dog", "image_not_found", "line 1.*'missing'"),
        ("missing\nb\nc", "image_not_found", "line 1.*'missing'"),
        ("missing.png,cat\nb.png,dog", "image_not_found", "line 1.*'missing.png'"),
        ("file,label,Label\nb.png,1,2", "ambiguous_names", "line 1"),
        ("file,width,height\nb.png,1,2", "label_column_not_found", "line 1"),
        ("file,target\nb.png,1", "ambiguous_target", "line 1"),
        ("0,b.png,1\n1,c.png,2", "ambiguous_columns", ""),
        ("file,label\n", "images_not_found", ""),
        ("", "images_not_found", ""),
        (STANDARD_CSV.encode("utf-16"), "invalid_encoding", ""),
    ],
)
def test_invalid_file_is_rejected_with_its_line(open_csv, text, code, pattern):
    with raises_error(code, match=f"Labels.CSV.*{pattern}"):
        open_csv(text)


def test_name_that_matches_two_images_is_rejected(open_csv, save_images):
    save_images("more/b.png")
    with raises_error("ambiguous_file_name", match=r"images/b\.png or more/b\.png"):
        open_csv(STANDARD_CSV)


def test_numeric_file_names_are_distinguished_from_labels(open_csv, save_images):
    save_images("0.png", "1.png", "2.png")
    for text in ("id,label\n0,2\n1,0\n2,1", "0.png,2\n1.png,0\n2.png,1"):
        dataset = open_csv(text)
        assert (dataset.files, dataset.labels.tolist()) == (("0.png", "1.png", "2.png"), [2, 0, 1])
    with raises_error("ambiguous_columns"):
        open_csv("0,2\n1,0\n2,1")


def test_absolute_path_inside_the_directory_is_read(open_csv, tmp_path):
    assert open_csv(f"file,label\n{tmp_path}/images/c.png,1").files == ("images/c.png",)


def test_list_of_files_is_unlabelled(open_csv):
    dataset = open_csv("file\nc.png\na a.png")
    assert (dataset.files, dataset.labels, dataset.targets) == (("images/c.png", "images/a a.png"), None, None)


def test_space_delimited_file_with_synsets_is_read(tmp_path, save_images):
    save_images("a.JPEG", "b.JPEG")
    (tmp_path / "val.txt").write_text("b.JPEG n01443537\na.JPEG 65\n")
    assert open_dataset(tmp_path / "val.txt", ModelCard((3, 8, 8), 1000)).labels.tolist() == [1, 65]


def test_class_names_are_not_indexed_by_sort_order(open_csv):
    with raises_error("class_names_unavailable"):
        open_csv("b.png,cat\nc.png,dog", ModelCard((3, 8, 8), 2))


def test_label_with_a_possible_thousands_separator_is_rejected(open_csv):
    with raises_error("ambiguous_class", match="2 or 2000"):
        open_csv("b.png,2.000", ModelCard((3, 8, 8), 5000))


def test_oversized_file_is_rejected(open_csv, monkeypatch):
    monkeypatch.setattr("attack_client.data.labels.rows.MAX_FILE_BYTES", 10)
    with raises_error("labels_file_too_large"):
        open_csv(STANDARD_CSV)
