import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from autoreg.core.errors import InputError
from autoreg.data.tables.files import as_times, find_column, read_table

CLEAN = """\
city,price,rooms,sold,day
Oslo,1234.5,3,true,2024-01-31
"Rome, IT",-0.25,,false,2024-02-01
,7.0,2,true,2024-03-15
"""
EXPECTED = pd.DataFrame(
    {
        "city": ["Oslo", "Rome, IT", None],
        "price": [1234.5, -0.25, 7.0],
        "rooms": [3, np.nan, 2],
        "sold": [True, False, True],
        "day": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-03-15"]),
    }
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read


def respelt(**changes):
    """The clean file with other dates, or with other text in place of some."""
    text = CLEAN
    for old, new in zip(["2024-01-31", "2024-02-01", "2024-03-15"], changes.get("days", []), strict=False):
        text = text.replace(old, new)
    for old, new in changes.get("cells", {}).items():
        text = text.replace(old, new)
    return text


SAME_TABLE = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Sales report\nExported,today\n\n" + CLEAN,
    "padded title": "Sales report,,,,\n,,,,\n" + CLEAN,
    "comments": "# by me, today, for you, and, them\n# v2\n" + CLEAN + "# end\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "rows end with a separator": CLEAN.replace("\n", ",\n").replace("day,", "day"),
    "header again": CLEAN.replace("\n,7.0", "\ncity,price,rooms,sold,day\n,7.0"),
    "spaces": respelt(cells={"Oslo,": " Oslo , ", "price": " price ", ",2,": ", 2 ,"}),
    "case": respelt(cells={"true": "TRUE", "false": "False"}),
    "missing words": respelt(cells={",,": ",N/A,", "\n,7": "\nN/A,7"}),
    "r": respelt(cells={"city": '"city"', ",,": ",NA,", "\n,7": "\nNA,7"}),
    "accounts": respelt(cells={"1234.5": '"$1,234.50"', "-0.25": "($0.25)"}),
    "day first": respelt(days=["31/01/2024", "1/2/2024", "15/03/2024"]),
    "month first": respelt(days=["1/31/24", "2/1/24", "3/15/24"]),
    "month names": respelt(days=["31 Jan 2024", '"February 1, 2024"', "15-MAR-24"]),
    "tabs": CLEAN.replace(",", "\t").replace('"Rome\t IT"', "Rome, IT"),
    "german": "sep=;\ncity;price;rooms;sold;day\nOslo;1.234,5;3;true;31.01.2024\n"
    "Rome, IT;-0,25;;false;01.02.2024\n;7;2;true;15.03.2024\n",
}


@pytest.mark.parametrize("text", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert_frame_equal(read(text), EXPECTED)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_and_truncated_ones_refused(read, suffix, module):
    packed = module.compress(CLEAN.encode())
    assert_frame_equal(read(packed, f"t.csv.{suffix}"), EXPECTED)
    with pytest.raises(InputError, match="cut short"):
        read(packed[:-12], f"t.csv.{suffix}")


def test_zip_and_parquet(tmp_path, read):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert_frame_equal(read_table(tmp_path / "t.zip"), EXPECTED)
    assert_frame_equal(read(EXPECTED.set_index("city").to_parquet(), "t.parquet"), EXPECTED)
    with pytest.raises(InputError, match="cut short"):
        read(EXPECTED.to_parquet()[:-20], "t.parquet")


def test_an_excel_sheet_reads_as_a_csv_file_does(tmp_path, read):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        EXPECTED.to_excel(book, index=False, startrow=2, na_rep="N/A")
        book.sheets["Sheet1"]["A1"] = "Sales report"
    assert_frame_equal(read_table(tmp_path / "t.xlsx"), EXPECTED)
    pd.DataFrame({"city": ["Oslo", "Rome", "Total"], "x": [1, 2, 3]}).to_excel(
        tmp_path / "t.xlsx", index=False, startrow=1
    )
    with pytest.raises(InputError, match="'Total' on line 5"):
        read_table(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="damaged"):
        read(b"PK", "t.xlsx")


def test_text_columns_stay_as_written(read):
    frame = read("ID,code,n\n007,NA,007\n010,1.50,010\n", text_columns=["id", "code", "absent"])
    assert frame.to_dict("list") == {"ID": ["007", "010"], "code": ["NA", "1.50"], "n": [7, 10]}


def test_none_and_na_are_labels_among_words_and_gaps_among_numbers(read):
    frame = read("label,x\nNone,NA\nNA,None\nMild,2\n")
    assert frame["label"].tolist() == ["None", "NA", "Mild"]
    np.testing.assert_array_equal(frame["x"], [np.nan, np.nan, 2])


def test_words_get_one_spelling_but_letters_and_codes_keep_their_case(read):
    frame = read("word,letter,code\nyes,a,aBc\nyes,A,AbC\nYES.,a,aBc\nno,b,Co\nNo,B,CO\nno,b,Co\n")
    assert frame["word"].tolist() == ["yes"] * 3 + ["no"] * 3
    assert frame[["letter", "code"]].nunique().tolist() == [4, 4]


def test_empty_rows_change_no_type(read):
    assert_frame_equal(read(f"a,b\n{2**60 + 1},1.0\n,\n3,2.0\n"), pd.DataFrame({"a": [2**60 + 1, 3], "b": [1.0, 2.0]}))


def test_other_columns_settle_what_a_mark_means(read):
    assert read("a;b\n1.234;0,5\n2.000;1\n")["a"].tolist() == [1234, 2000]
    assert read("a;b\n1.234;0.5\n2.000;1\n")["a"].tolist() == [1.234, 2]
    assert read('a,b\n1.234,"1,234"\n2.000,5\n').to_dict("list") == {"a": [1.234, 2], "b": [1234, 5]}
    assert read("a,b\n12.5%,x\n50%,y\n")["a"].tolist() == [0.125, 0.5]


def test_numbers_can_be_column_names_and_versions_are_not_dates(read):
    assert list(read("0,1,2\n5,3,1\n")) == ["0", "1", "2"]
    assert read(",version\n0,1.2.10\n1,1.3.11\n").to_dict("list") == {
        "Unnamed: 0": [0, 1],
        "version": ["1.2.10", "1.3.11"],
    }


def test_times_with_zones_become_utc(read):
    frame = read("t\n2024-03-31T01:00:00+01:00\n2024-03-31T03:00:00+02:00\n")
    assert frame["t"].tolist() == [pd.Timestamp("2024-03-31 00:00Z"), pd.Timestamp("2024-03-31 01:00Z")]


def test_a_type_can_change_far_down_a_file(read):
    n = 150_000  # Several of the reader's batches.
    frame = read("a,b,c,d\n" + "100,200,07,1\n" * n + "0.5,N/A,x,2\n")
    assert frame.iloc[0].tolist() == [100, 200, "07", 1]
    assert frame.iloc[-1].fillna(-1).tolist() == [0.5, -1, "x", 2]
    assert frame.dtypes.tolist() == ["float64", "float64", "str", "int64"]


NUMBERS = "x,y\n" + "".join(f"{i}.5,a\n" for i in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b", "no rows"),
        ("a,b\n,\n", "no rows"),
        ("a,b,c\n1,2,3\n\n4,5\n6,7,8\n", "Line 4 .* 2 cells .* Add the missing"),
        ("a,b,c\n1,2,3\n4,5,6,7\n6,7,8\n", "Line 3 .* 4 cells .* quotes"),
        ("a,b,c\n1,2,3\n4,5", "Line 3 .* cut short"),
        ('a,b\n1,x\n2,"y\n3,z\n4,w\n', "Line 3 .* never closes"),
        ("a,b,c\n#1,2,3\n#4,5\n#6,7,8\n", "Line 3 .* 2 cells"),
        ("city,x\nOslo,1\nRome,2\nTotal,3\n", "'Total' on line 4 .* sum up"),
        ("a,b,a\n1,2,3\n", "two columns 'a'"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "Line 1 .* not column names"),
        ("Title\nx,day\n1,01/01/2024\n\n2,01/02/2024\n", "'01/02/2024' on line 5 .* day first or month first"),
        ("day\n13/01/2024\n14/01/2024\n01/15/2024\n", "'01/15/2024' on line 4 .* other way round"),
        ("day\n2024-02-28\n2024-02-30\n", "'2024-02-30' on line 3 .* calendar"),
        ("a;b\n12;x\n1.234;y\n", "'1.234' on line 3 .* decimals or thousands"),
        ("a;b\n1,5;x\n2,5;x\n0.25;y\n", "'0.25' on line 4 .* another decimal mark"),
        ("x,y\nabout 3,a\n1.5,a\n2.25,b\n", "'x' has 'about 3' on line 2"),
        (NUMBERS + "12 kg,b\n", "'x' has '12 kg' on line 32"),
        ("city,x\nMálaga,1\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_missing_file_or_another_format(read, tmp_path):
    read(CLEAN, "houses.csv")
    with pytest.raises(InputError, match=r"Did you mean 'houses\.csv'"):
        read_table(tmp_path / "house.csv")
    with pytest.raises(InputError, match="not a CSV, TSV or Parquet"):
        read(b"PK", "houses.xls")


def test_find_column():
    frame = pd.DataFrame(columns=[" Price", "age", "AGE", 3])
    assert [find_column(frame, name, "target") for name in ("price", "AGE", 3, "3")] == [" Price", "AGE", 3, 3]
    with pytest.raises(InputError, match=r"target column 'prize' .* Did you mean ' Price'"):
        find_column(frame, "prize", "target")
    with pytest.raises(InputError, match="id column 'Age' could be any of"):
        find_column(frame, "Age", "id")


@pytest.mark.parametrize(
    "values",
    [
        [2**60 + 2, 2**60, 2**60 + 1],
        ["10", "2", "9.5"],
        ["1/2/2024", "31/12/2023", "2/1/2024"],
        ["Mar 1, 2024 1:00 PM", "Dec 5, 2023 9:00 AM", "Mar 1, 2024 2:00 AM"],
        pd.to_datetime(["2024-03-01", "2023-01-01", "2024-01-01"]).tz_localize("Asia/Seoul"),
        pd.to_datetime(["2024-03-01", "2023-01-01", "2024-01-01"]).date,
        pd.PeriodIndex(["2024Q2", "2023Q4", "2024Q1"], freq="Q"),
        pd.to_timedelta([3, 1, 2], unit="h"),
    ],
)
def test_times_sort_in_time_order(values):
    times = as_times(pd.Series(values), "when")
    assert times.dtype.kind in "ifM"
    assert np.argsort(times).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2024-01-01", None], "'when' is empty in row 1"),
        ([1.0, np.nan], "'when' is empty in row 1"),
        (["01/01/2024", "01/02/2024"], "'01/02/2024' in row 1, which could be day first"),
        (["2024-01-01", "soon"], "'soon' in row 1, which is not a date"),
    ],
)
def test_bad_times_name_their_row(values, message):
    with pytest.raises(InputError, match=message):
        as_times(pd.Series(values), "when")


def test_brackets_are_negatives_among_amounts_and_names_among_codes(read):
    frame = read("code,mixed,money\n(1),1,$5\n(2),(1),($3)\n(1),2,$1\n")
    assert frame.to_dict("list") == {"code": ["(1)", "(2)", "(1)"], "mixed": ["1", "(1)", "2"], "money": [5, -3, 1]}
    assert read("profit\n(35)\n" + "\n".join(map(str, range(100, 130))))["profit"].tolist() == [-35, *range(100, 130)]
    assert read("code\n" + "\n".join(f"({i})" for i in range(50)))["code"].tolist() == [f"({i})" for i in range(50)]


def test_amounts_in_two_currencies_are_refused(read):
    with pytest.raises(InputError, match=r"'¥12' on line 3 .* other amounts in \$"):
        read("price\n$12\n¥12\n$7\n")


def test_lines_are_counted_past_comments_and_a_quoted_line_break_is_kept(read):
    with pytest.raises(InputError, match="'2024-02-30' on line 6"):
        read("x,day\n1,2024-02-28\n# a note\n  \n\n2,2024-02-30\n")
    assert read('a,b\n1,x\n2,"y\nz"\n')["b"].tolist() == ["x", "y\nz"]
    assert read(f'a,b\n1,"{"long, " * 50_000}"\n2,y\n')["a"].tolist() == [1, 2]
