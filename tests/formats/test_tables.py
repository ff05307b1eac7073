"""CSV as people save it gives the clean file's numbers, or an error that names the place."""

import gzip
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorferry import DecodeError, InvalidInput
from tensorferry.files.readers import read_contents
from tensorferry.files.requests import read_requests
from tests.formats.samples import value_in, written_by, zipped
from tests.values import assert_same

X = torch.tensor([[1.5, -2, 1234.25], [0.5, 3, 4]])
CLEAN = "1.5,-2,1234.25\n0.5,3,4\n"
GERMAN = "Größe;b;c\r\n1,5;-2;1234,25\r\n0,5;3;4\r\n"
SAME = {
    "no last line break": CLEAN.strip(),
    "CR": CLEAN.replace("\n", "\r"),
    "doubled CR": CLEAN.replace("\n", "\r\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "padded": CLEAN.replace(",", " ,\t"),
    "aligned": "Run 7\n  1.5  -2  1234.25\n  0.5   3     4\n",
    "savetxt": written_by(np.savetxt, X, header="a b 3").decode(),
    "titles": "Results; run 2, final\nYear,2024,\n\na,b,c\n" + CLEAN,
    "a header of two lines": '"a\n(cm)",b,c\n' + CLEAN,
    "empty rows and sides": ",,,,\n,1.5,-2,1234.25,\n\n,,,,\n,0.5,3,4,\n\n",
    "quoted": '"1.5","-2","1,234.25"\n"0.5","3","4"\n',
    "quoted decimal commas": '"1,5",-2,"1234,25"\n"0,5",3,4\n',
    "declared": "sep=;\n" + GERMAN,
    "grouped": "1,5;\u22122;1.234,25\n,5;+3;4E0\n",
    "grouped by spaces": "1,5\t-2\t1\u202f234,25\n0,5\t3\t4\n",
    "pandas": ",a,b,c\n0,1.5,-2,1234.25\n1,0.5,3,4\n",
    "pandas with no names": ",0,1,2\n0,1.5,-2,1234.25\n1,0.5,3,4\n",
    "R": '"","a","b","c"\n"1",1.5,-2,1234.25\n"2",0.5,3,4\n',
    "R's named rows": '"","a","b","c"\n"Old car",1.5,-2,1234.25\n"Bus 7",0.5,3,4\n',
    "write.table": '"a" "b" "c"\n"1" 1.5 -2 1234.25\n"2" 0.5 3 4\n',
    "write.table, chosen rows": '"a","b","c"\n"9",1.5,-2,1234.25\n"4",0.5,3,4\n',
    "write.table, named rows": '"a" "b" "c"\n"Old car" 1.5 -2 1234.25\n"Bus 7" 0.5 3 4\n',
    "write.table, no quotes": "a b c\n1 1.5 -2 1234.25\n2 0.5 3 4\n",
    "write.table, bare names": "a\tb\tc\nOld car\t1.5\t-2\t1234.25\nBus 7\t0.5\t3\t4\n",
    "write.table, no header": '"1" 1.5 -2 1234.25\n"2" 0.5 3 4\n',
    "units": "[mm],[kg],[s]\n" + CLEAN,
    "units with no letters": "[%],[1/°],[0]\n" + CLEAN,
    "a title in brackets": "[Data]\na,b,c\n" + CLEAN,
    "years in a comment": "# 2019,2020,2021\n" + CLEAN,
    **{
        f"a column named {name}": f"{name},b,c\n{CLEAN}"
        for name in ("{a}", "ID3", "RIFF", "GIF89a", "OggS", "fLaC", "BMI", "array(x)")
    },
}


@pytest.mark.parametrize("name", SAME)
def test_layouts(name):
    assert_same(value_in(SAME[name].encode()), X)


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings(encoding):
    assert_same(value_in(GERMAN.encode(encoding)), X)
    assert_same(value_in(gzip.compress(GERMAN.encode(encoding))), X)


@pytest.mark.parametrize(
    ("header", "encoding"),
    [
        ("é\tà\tç", "cp1252"),
        ("\t".join(["Длина"] * 3), "cp1251"),
        ("Länge €\tb\tc", "utf-8"),
        ("явка\tb\tc", "cp1251"),  # which starts as an MP3 frame does
    ],
)
def test_a_short_table_keeps_its_numbers_under_any_header(header, encoding):
    text = f"{header}\n1\u00a0234,5\t2\t3\n"
    assert_same(value_in(text.encode(encoding)), torch.tensor([[1234.5, 2, 3]]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7", [[7]]),
        ("TRUE,false", [[True, False]]),
        ("True,2,NaN,-INF", [[1, 2, math.nan, -math.inf]]),
        ("1,250;0,5", [[1.25, 0.5]]),
        ("1.250;1.000,5", [[1250, 1000.5]]),
        ("1.250,3", [[1.25, 3]]),
        ("a,b\n1,234", [[1, 234]]),
        ("255,255,255", [[255, 255, 255]]),
        ('"a"\n"1"\t1.5\n"2"\t0.5', [[1.5], [0.5]]),
        ("Results\n1\t1.5\n2\t0.5", [[1, 1.5], [2, 0.5]]),
        ('"id","a"\n"1",1.5', [[1, 1.5]]),
        ('Results\n"1,5",2', [[1.5, 2]]),
        ("2019.0,2020\n1.5,2.5", [[2019, 2020], [1.5, 2.5]]),
        ("from,to\n2019,2020\n1.5,2.5", [[2019, 2020], [1.5, 2.5]]),
        ("2019,2020\n2020,2021", [[2019, 2020], [2020, 2021]]),
        ("2019,7\n2020,1.5", [[2019, 7], [2020, 1.5]]),
        ("0,0,0\n0.5,1.5,2.5", [[0, 0, 0], [0.5, 1.5, 2.5]]),
        ("[1,\n2,\n3]", [1, 2, 3]),
    ],
)
def test_values(text, expected):
    assert_same(value_in(text.encode()), torch.tensor(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n7;1,234", 'line 2, column 2: "1,234" can mean 1234 or 1.234; write it as 1234, or'),
        ("7;1.234", '"1.234" can mean 1234 or 1.234'),
        ('0.5,"1,234"', "or as 1.2340"),
        ("1,234\n12,500", 'line 1: "1,234" can be one number or 2'),
        ("weight\n1,5\n2,25", 'line 2: "1,5" can be one number or 2'),
        ("1,05\n2,5", "one number or 2"),
        ("1 000\n2 500", "one number or 2"),
        ("1,5;2.5", 'column 2: expected the decimal mark of "1,5"'),
        ("a,b\n1,5,2,5", "line 2: expected 2 numbers, .* got 4"),
        ("a,b,c\n1,2,\n3,4,", "line 2: expected 3 numbers"),
        ("a b\n7 0.5 2\n3 0.5 3", "line 2: expected 2 numbers"),
        ("a,b\n1,5,2\n2,5,3", "line 2: expected 2 numbers"),
        ("2019,2020,2021\n1.5,2.5,3.5", "line 1: .* or a header; .* write its 2019 as 2019.0"),
        ("Sales\n2020;2010;2000\n3500,5;4100;3900", "line 2: .* can be data, or a header"),
        ("2019,2020,2021\n5,7,9", "can be data, or a header"),
        ("2010,2015,2020\n5,7,9", "can be data, or a header"),
        ("2019\n1.5\n2.5", "can be data, or a header"),
        ("450,532,650\n0.5,0.25,0.75", "can be data, or a header"),
        ("1,2\n" + "1.5,7.5\n" * 3, "can be data, or a header"),
        ("[1, 2, 3]\n[4, 5, 6]", "expected valid JSON"),
        ("1,5 200,5", 'column 2: expected a number, got "5 200"'),
        ("1,2,3\n4,5", "line 2: expected 3 numbers"),
        ("1,2\n4,5,6", "line 2: expected 2 numbers"),
        ("1,2,\n4,5,6", "line 1, column 3: .* an empty cell"),
        ("x,2,3\n4,5,6", 'line 1, column 1: expected a number, got "x"'),
        ("#N/A,2\n4,5", 'line 1, column 1: .* "#N/A"'),
        ("NA\n1\n2", 'line 1, column 1: .* "NA"'),
        ("1O\n1\n2", 'line 1, column 1: .* "1O"'),
        ("value\nabout 5\n2", "line 2: .* a header or a value"),
        ('value\n1\n""\n2', "line 3: .* an empty cell"),
        ("1,2,3\nTotal,2,3", 'line 2, column 1: .* "Total"'),
        ("0,1,2\n0.5,1.0,2.5", "the header that pandas writes"),
        (",a,b\n7,1,2\n3,1,2", "column 1 has no name"),
        ('"Run\n1,2,3\n', "line 1: .* quotation marks"),
        ("1,2,1e999", "column 3: .* fits float64"),
        (f"0.5,2,{2**53 + 1}", "column 3: .* shares a dtype"),
    ],
)
def test_what_is_unclear_is_refused(text, message):
    with pytest.raises(DecodeError, match=message):
        value_in(text.encode())


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("a,b\n1,2", 'line 1 is taken as a title or header: "a | b"'),
        ("1\n\n2", "line 2 has no numbers and is left out"),
        ("1,5\n2,5", '"1,5" is taken as 2 numbers, not as one'),
        ("0,1,2\n3,4,5", 'line 1 is taken as data, not as a header: "0 | 1 | 2"'),
        ("1,2,3\n4.5,5.5,6.5", 'line 1 is taken as data, not as a header: "1 | 2 | 3"'),
    ],
)
def test_a_choice_is_told(run, text, note):
    assert read_contents(text.encode()).records[0].facts["notes"] == [note]
    assert f"note: {note}" in run("inspect", text.encode())
    assert f"note: {note}" in run("convert", text.encode(), "x.npy")


@pytest.mark.parametrize("separator", [",", " "])
def test_a_header_with_a_name_for_each_pixel(separator):
    row = torch.arange(12_288)
    lines = [f"pixel{n}" for n in row.tolist()], map(str, row.tolist())
    assert_same(value_in("\n".join(map(separator.join, lines)).encode()), row[None])


def test_a_byte_order_mark_before_a_code_page_costs_no_row():
    assert_same(value_in(b"\xef\xbb\xbf1\n# \xf6\n3\n"), torch.tensor([[1], [3]]))


def test_a_workbook_is_named():
    with pytest.raises(DecodeError, match="save its sheet as CSV"):
        value_in(zipped({"xl/workbook.xml": ""}))


@pytest.mark.parametrize("text", [b"0.1,2", b"[[0.1, 2]]"])
def test_decimals_are_rounded_for_an_example_or_when_asked(run, text):
    run("convert", text, "exact.npy")
    run("convert", text, "half.npy", "--dtype", "float16")
    assert np.load("exact.npy").tolist() == [[0.1, 2]]
    assert_same(torch.from_numpy(np.load("half.npy")), torch.tensor([[0.1, 2]]).half())
    assert_same(read_requests(Path("file0"), {}).values, [torch.tensor([[0.1, 2]])])
    Path("file0").write_bytes(text.replace(b"2", b"16777217"))
    with pytest.raises(InvalidInput, match="would become 16777216"):
        read_requests(Path("file0"), {})
