"""Workbooks that openpyxl, odfpy and xlwt wrote are read like the same table in CSV."""

import csv
import datetime
import gzip
import io
import random
import zipfile

import openpyxl
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st
from msoffcrypto.format.ooxml import OOXMLFile
from odf import teletype
from odf.element import Element
from odf.opendocument import OpenDocumentSpreadsheet, OpenDocumentText
from odf.table import Table, TableCell, TableRow
from odf.text import P

from companion.data.records import canonical
from companion.data.sources import Reader, Source
from companion.errors import CompanionError
from tests.data.test_containers import records, tarred, zipped
from tests.helpers import exchange

PAIRS = [("Où est le café?", 'Là, "près"; voilà\nl’église'), ("007", "NA"), ("1.50", "null")]
EXPECTED = [{"messages": exchange(*pair)} for pair in PAIRS]
HEADER = ["question", "answer"]
TABLE = [HEADER, *PAIRS]
CALC = "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"


def saved(book):
    book.save(out := io.BytesIO())
    return out.getvalue()


def excel_book(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def xlsx(**sheets):
    return saved(excel_book(**sheets))


def ods_cell(value, **more):
    if isinstance(value, Element):
        return value
    if isinstance(value, bool):
        return TableCell(valuetype="boolean", booleanvalue=str(value).lower())
    if isinstance(value, int | float):
        return TableCell(valuetype="float", value=repr(value))
    if isinstance(value, datetime.date):
        return TableCell(valuetype="date", datevalue=value.isoformat())
    cell = TableCell(valuetype="string", **more) if value else TableCell()
    for line in value.split("\n") if value else []:
        cell.addElement(paragraph := P())
        teletype.addTextToElement(paragraph, line)
    return cell


def ods(repeated=1, **sheets):
    book = OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        book.spreadsheet.addElement(table := Table(name=name))
        for row in rows:
            table.addElement(element := TableRow(numberrowsrepeated=repeated))
            for value in row:
                element.addElement(ods_cell(value))
    return saved(book)


def xls(**sheets):
    book, dates = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for i, row in enumerate(rows):
            for j, value in enumerate(row):
                sheet.write(i, j, value, *([dates] if isinstance(value, datetime.date) else []))
    return saved(book)


def as_csv(rows):
    width = max(map(len, rows))
    csv.writer(out := io.StringIO()).writerows([*row, *[""] * (width - len(row))] for row in rows)
    return out.getvalue().encode()


each_format = pytest.mark.parametrize("write", [xlsx, ods, xls])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """The records, and what the user is told. The file's name says nothing of its format."""

    def save_and_read(data, **options):
        path.write_bytes(data)
        source = Source([str(path)], **options)
        found = [canonical(record) for record in Reader(source, chat=True)]
        return found, " ".join(source.findings())

    path = tmp_path_factory.mktemp("sheets") / "file.csv"
    return save_and_read


@each_format
@pytest.mark.parametrize(
    ("rows", "columns", "told"),
    [
        (TABLE, [], ""),
        ([[], ["", " Question", "ANSWER"], *(["", *pair] for pair in PAIRS)], [], ""),
        ([HEADER, [], PAIRS[0], ["", " "], *PAIRS[1:], []], [], ""),
        ([["My questions"], [], *TABLE], [], 'line 3. The lines above are left out, from "My q'),
        ([*TABLE[:2], HEADER, *TABLE[2:]], [], "repeats its header"),
        ([["Frage", "Antwort"], *PAIRS], ["prompt=Frage,response=Antwort"], ""),
        ([["", *pair] for pair in PAIRS], ["prompt=2,response=3"], ""),
    ],
    ids=["plain", "from B2", "gaps", "title", "joined", "mapped", "no header"],
)
def test_a_sheet_reads_like_its_csv(read, write, rows, columns, told):
    found, findings = read(write(Sheet=rows), columns=columns)
    assert found == read(as_csv(rows), columns=columns)[0] == EXPECTED
    assert told in findings if told else not findings


@pytest.mark.parametrize("write", [xlsx, ods])
@given(st.lists(st.tuples(*[st.text(' a7,;"\t\n<&é你', max_size=6)] * 2), min_size=1, max_size=3))
def test_any_text_reads_like_its_csv(read, write, pairs):
    rows = [HEADER, *([f"q{question}", f"{answer}."] for question, answer in pairs)]
    assert read(write(Sheet=rows))[0] == read(as_csv(rows))[0]


@each_format
def test_values_are_spelled_as_a_spreadsheet_shows_them(read, write):
    spellings = [
        *[("007", "007"), ("1.0", "1.0"), (1, "1"), (1.0, "1"), (0, "0"), (-2.5, "-2.5")],
        *[(0.1 + 0.2, "0.3"), (0.00001, "0.00001"), (1234567890123456, "1234567890123456")],
        *[(True, "TRUE"), (False, "FALSE"), (datetime.date(2024, 1, 2), "2024-01-02")],
        (datetime.datetime(2024, 1, 2, 3, 4), "2024-01-02 03:04:00"),
    ]
    found, _ = read(write(Sheet=[HEADER, *(["q", value] for value, _ in spellings)]))
    assert found == [{"messages": exchange("q", text)} for _, text in spellings]


def test_times_and_windows_line_ends(read):
    values = [datetime.time(3, 4), datetime.timedelta(hours=30), "a_x000D_\nb"]
    found, _ = read(xlsx(Sheet=[HEADER, *(["q", value] for value in values)]))
    assert [row["messages"][1]["content"] for row in found] == ["03:04:00", "30:00:00", "a\nb"]


@each_format
def test_every_sheet_is_read_or_named(read, write):
    swapped = [row[::-1] for row in [HEADER, *PAIRS[1:]]]
    found, told = read(write(About=[["Read me"], ["first"]], One=TABLE[:2], Blank=[], Two=swapped))
    assert found == EXPECTED
    assert '"About" has no known columns and is left out, "One" is read, "Blank" is empty' in told


def test_a_hidden_sheet_is_left_out_and_named(read):
    book = excel_book(Shown=TABLE, Old=TABLE)
    book["Old"].sheet_state = "hidden"
    found, told = read(saved(book))
    assert found == EXPECTED
    assert '"Old" is hidden and is left out' in told


def test_a_formulas_error_is_a_bad_record(read):
    data = xlsx(Sheet=[*TABLE, ["Why?", "#DIV/0!"]])
    with pytest.raises(CompanionError, match=r'sheet "Sheet", row 5: column 2 holds .* #DIV/0!'):
        read(data)
    assert read(data, skip_bad=True)[0] == EXPECTED


def test_a_formula_with_no_result_is_reported(read):
    failed = ods_cell("#DIV/0!", stringvalue="", formula="of:=1/0")  # as LibreOffice writes it
    failed.setAttrNS(CALC, "value-type", "error")
    for data in (xlsx(Sheet=[*TABLE, ["Sum?", "=1+1"]]), ods(Sheet=[*TABLE, ["Why?", failed]])):
        assert "has 1 formulas that failed or were never worked out" in read(data)[1]


@each_format
def test_a_workbook_in_an_archive(read, write):
    files = {"a.bin": write(Sheet=TABLE), "~$a.xlsx": b"\x05Alice" + bytes(160)}
    for archive in (zipped(files), gzip.compress(tarred(files)), gzip.compress(files["a.bin"])):
        assert read(archive)[0] == EXPECTED


def test_a_workbook_that_is_open_in_excel(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.xlsx").write_bytes(xlsx(Sheet=TABLE))
    (tmp_path / "~$a.xlsx").write_bytes(b"\x05Alice" + bytes(160))
    assert records(tmp_path) == records(tmp_path / "*.xlsx") == EXPECTED
    outcome = cli("data", "convert", "a.xlsx", "~$a.xlsx")
    assert (outcome.code, len(outcome.out.splitlines())) == (0, len(PAIRS))


def with_password():
    OOXMLFile(io.BytesIO(xlsx(Sheet=TABLE))).encrypt("secret", out := io.BytesIO())
    return out.getvalue()


def with_far_cell():
    book = excel_book(Sheet=TABLE)
    book["Sheet"]["XFD1048576"] = "x"
    return saved(book)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_password, "has a password"),
        (with_far_cell, "cells that lie far from the table"),
        (lambda: ods(10**6, Sheet=[[ods_cell("x" * 999, numbercolumnsrepeated=9)]]), "1 GB"),
        (lambda: xlsx(Sheet=TABLE)[:-30], "damaged or incomplete"),
        (lambda: xls(Sheet=TABLE)[:600], "cannot be read as a spreadsheet"),
        (lambda: saved(OpenDocumentText()), "is an office document"),
        (lambda: xlsx(Sheet=[["Frage", "Antwort"], *PAIRS]), "Frage.*--columns"),
        (lambda: xlsx(Sheet=[HEADER, ["a", "b", "c"]]), "column with no name"),
    ],
)
def test_what_cannot_be_read_says_why(read, make, message):
    with pytest.raises(CompanionError, match=message):
        read(make(), skip_bad=True)


def test_a_range_that_is_only_claimed_costs_nothing(read):
    with zipfile.ZipFile(io.BytesIO(xlsx(Sheet=TABLE))) as book:
        files = {name: book.read(name) for name in book.namelist()}
    before = files["xl/worksheets/sheet1.xml"]
    files["xl/worksheets/sheet1.xml"] = before.replace(b"A1:B4", b"A1:XFD1048576")
    assert b"A1:B4" in before
    assert read(zipped(files))[0] == EXPECTED


@each_format
def test_damage_anywhere_gives_a_message_and_never_a_crash(read, write):
    whole, chance, refused = write(Sheet=TABLE), random.Random(0), 0
    for _ in range(150):
        data = bytearray(whole)
        data[chance.randrange(8, len(data))] = chance.randrange(256)
        try:
            read(bytes(data))
        except CompanionError:
            refused += 1
    assert refused
