"""A table's columns are matched by name, from a file and over HTTP."""

import json

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry import Error, InvalidInput, Spec, TooLarge
from tensorferry.files import without_torch
from tensorferry.files.requests import read_examples, read_input, read_requests
from tensorferry.interop.plain.values import Slot
from tensorferry.worker.bodies.tables import read_table
from tests.formats.samples import archive, written_by

NAMED = Spec(torch.float32, ("batch", 2), columns=["rooms", "living area"])
UNNAMED = Spec(torch.float32, ("batch", 2))
ROWS = [[1.5, 2.5], [3, 4.5]]
SWAPPED = "2.5,1.5\n4.5,3\n"


@pytest.fixture
def file(tmp_path):
    def file(data, name="file.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return file


@pytest.fixture(params=["FILE", "INPUT=FILE", "HTTP"])
def read(request, file):
    return {
        "FILE": lambda text, spec: read_requests(file(text), {"x": spec}).values[0],
        "INPUT=FILE": lambda text, spec: read_input(file(text), "x", spec).values[0],
        "HTTP": lambda text, spec: read_table(text.encode(), Slot("x", spec)),
    }[request.param]


@pytest.mark.parametrize(
    "text",
    [
        "rooms,living area\n1.5,2.5\n3,4.5",
        "1.5,2.5\n3,4.5",
        "# sold in May, by rooms\n1.5,2.5\n3,4.5",
        "#\n# sorted by rooms\n1.5,2.5\n3,4.5",
        "# living_area rooms\n" + SWAPPED,
        "# living area, rooms\n" + SWAPPED,
        "living area,rooms\n" + SWAPPED,
        '\ufeff"Living_Area", ROOMS \r\n' + SWAPPED.replace("\n", "\r\n"),
        '"living\narea",rooms\n' + SWAPPED,
        "living\u00a0area;rooms\n2,5;1,5\n4,5;3",
        "Sales,May\nliving area,rooms\n" + SWAPPED,
        "living area,rooms\n[m2],[n]\n" + SWAPPED,
        ",living area,rooms\n0,2.5,1.5\n1,4.5,3",
        "Unnamed: 0,living area,rooms\n0,2.5,1.5\n1,4.5,3",
        '"living area" "rooms"\n"1" 2.5 1.5\n"2" 4.5 3',
        "#living area,rooms\n" + SWAPPED,
        written_by(np.savetxt, np.fliplr(ROWS), header="living area,rooms").decode(),
        written_by(np.savetxt, np.fliplr(ROWS), header="living_area rooms").decode(),
    ],
)
def test_columns_go_by_their_names(read, text):
    assert read(text, NAMED).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("living area,room\n" + SWAPPED, 'missing "rooms"; surplus "room" .did you mean "rooms"'),
        ("a,b\n" + SWAPPED, 'surplus "a", "b". Expected "rooms", "living area"'),
        ("# rooms,living area\na,b\n" + SWAPPED, 'surplus "a", "b"'),
        ("rooms,rooms\n" + SWAPPED, 'missing "living area"'),
        ("rooms\n1.5\n2.5", 'missing "living area"'),
        ("rooms,living area,price\n1,2,3", 'surplus "price"'),
        ("# price,rooms\n" + SWAPPED, 'surplus "price"'),
        ("# size,beds\n" + SWAPPED, 'surplus "size", "beds".* If the comment is no header'),
        ("# living area,rooms,price\n" + SWAPPED, 'surplus "price"'),
        ("living area;rooms\n" + SWAPPED, "line 1: expected a header with the columns"),
        (",0\nliving area,2.5\nrooms,1.5", "got them as rows"),
        ("living area,rooms\n1.5,16777217", "line 2, column 2: the integer 16777217"),
    ],
)
def test_other_names_are_refused(read, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(text, NAMED)


def test_names_that_are_alike(read):
    assert read("x,X\n1.5,2.5", Spec(torch.float32, columns=["X", "x"])).tolist() == [[2.5, 1.5]]
    twice = Spec(torch.float32, columns=["a", "a", "b"])
    assert read("a,a,b\n1,2,3", twice).tolist() == [[1, 2, 3]]
    with pytest.raises(InvalidInput, match="cannot be put in order"):
        read("b,a,a\n1,2,3", twice)


@pytest.mark.parametrize(
    ("top", "names"),
    [
        ("Sales,May\na,b\n", ("a", "b")),
        ("a,b\n[m],[s]\n", ("a", "b")),
        ("a,b\ncm,cm\n", ("a", "b")),
        ("# a,b\n", ("a", "b")),
        ("Sales in May\n", None),
        ("# made today, do not edit\n", None),
        ("# two columns\n# 2019,2020\n", None),
    ],
)
def test_which_line_names_an_examples_columns(file, top, names):
    assert read_examples(file(top + SWAPPED), {}, None).columns == names


def test_a_header_of_two_levels(file):
    names = read_examples(file("a,a,b,b\nlow,high,low,high\n1,2,3,4"), {}, None).columns
    later = file("b,b,a,a\nlow,high,low,high\n3,4,1,2")
    assert read_examples(later, {}, names).values[0].tolist() == [[1, 2, 3, 4]]


def test_an_order_that_is_assumed_is_told(file, run):
    [note] = read_requests(file(SWAPPED), {"x": NAMED}).notes
    assert note == 'there is no header, so the columns are taken as "rooms", "living area"'
    [value], notes, _ = read_requests(file("b,a\n" + SWAPPED), {"x": UNNAMED})
    assert value.tolist() == np.fliplr(ROWS).tolist()
    assert "the model has no names for its columns" in notes[-1]
    assert "Not carried over: columns" in run("convert", "file.csv", "out.npy")


def test_over_http_nothing_is_assumed():
    with pytest.raises(InvalidInput, match="the header cannot be matched"):
        read_table(f"b,a\n{SWAPPED}".encode(), Slot("x", UNNAMED))
    with pytest.raises(InvalidInput, match=r'unclear \("1,5" is taken as 2 numbers'):
        read_table(b"1,5\n2,5", Slot("x", NAMED))
    with pytest.raises(TooLarge, match="bytes of CSV"):
        read_table(SWAPPED.encode() * 2**17, Slot("x", NAMED))


class Price(tensorferry.TensorHandler):
    def load(self, model_dir):
        return None

    def forward(self, x):
        return x @ torch.tensor([1.0, 100.0])


def test_the_first_header_names_the_columns_of_every_example(file):
    later = file("area,rooms\n2.5,1.5", "later.csv")
    examples = [torch.ones(1, 2), file("rooms,area\n1.5,2.5"), later]
    with tensorferry.load(Price, examples=examples) as model:
        signature = model.signature()
        packed = list(model.handler.examples())
    assert 'float32 [batch, 2], columns "rooms", "area"' in str(signature)
    assert packed[2].tolist() == [[1.5, 2.5]]
    with pytest.raises(InvalidInput, match=r'other\.csv: columns: missing "area"'):
        tensorferry.load(Price, examples=[*examples, file("rooms,age\n1.5,2.5", "other.csv")])


def test_declared_columns_come_before_an_examples(file):
    examples = [file("living area,rooms\n" + SWAPPED)]
    with tensorferry.load(Price, examples=examples, inputs={"x": NAMED}) as model:
        assert model.signature().inputs["x"] == NAMED
    declaring = type("Declaring", (Price,), {"inputs": {"x": NAMED}})
    with pytest.raises(Error, match="in the order that the handler declares"):
        tensorferry.load(declaring, examples=examples)


@pytest.mark.parametrize("reader", [read_requests, without_torch.read_requests])
def test_an_archives_examples_fit_only_the_same_order(file, reader):
    def packed(*columns):
        files = {
            "tensorferry-signature.json": json.dumps({"inputs": {"x": {"columns": columns}}}),
            "example-1.safetensors": tensorferry.encode(torch.tensor(ROWS)),
        }
        return file(archive(**files), "m.mar")

    assert reader(packed("rooms", "living area"), {"x": NAMED}).values[0].tolist() == ROWS
    with pytest.raises(InvalidInput, match='packed with "living area", "rooms"'):
        reader(packed("living area", "rooms"), {"x": NAMED})


@pytest.mark.parametrize("columns", ["rooms", [], [2019]])
def test_columns_are_a_list_of_names(columns):
    with pytest.raises(ValueError, match="a list of names"):
        Spec(columns=columns)
