import os
from datetime import datetime
from pathlib import Path

import asyncssh
import openpyxl

import tarry
from hospital import core, roster, xlsx


def arrived(site):
    (path,) = site.standins.uploads.iterdir()
    return openpyxl.load_workbook(path)


def test_every_employee_arrives_with_text_as_text(site):
    names = ["=1+1", "http://example.com", "<r>x</r>", "<r><t>&</t></r>", "{=A1}", "007"]
    for number, name in enumerate(names, 3):
        site.sql("UPDATE hospital_employees SET name = ? WHERE id = ?", name, number)
    assert site.clerk.post("/roster").status_code == 403
    assert site.finish(site.admin, site.admin.post("/roster"))["state"] == "succeeded"

    sheet = arrived(site).active
    assert sheet.max_row == 26
    first = ["0000001", "เจ้าหน้าที่ตัวอย่าง ที่ 1", "Cardiology", "Bangkok", datetime(2010, 1, 1)]
    assert [cell.value for cell in sheet[2]] == first
    assert [(cell.value, cell.data_type) for cell in sheet["B"][3:9]] == [(n, "s") for n in names]
    (logged,) = site.admin.get("/transfers").json()
    assert (logged["rows"], logged["error"], logged["started_by"]) == (25, None, 1)
    assert logged["size"] == (site.standins.uploads / logged["name"]).stat().st_size


def test_rows_past_the_limit_of_a_sheet_go_on_the_next(site, monkeypatch):
    monkeypatch.setattr(xlsx, "ROWS_PER_SHEET", 10)
    roster.send_roster.enqueue()  # as the schedule does, with no user
    site.drain()
    sheets = [[cell.value for cell in sheet["A"]] for sheet in arrived(site)]
    assert [len(codes) for codes in sheets] == [11, 11, 6]
    assert [int(code) for codes in sheets for code in codes[1:]] == list(range(1, 26))


def test_a_server_with_another_host_key_gets_nothing(site):
    known_hosts = Path(os.environ["HOSPITAL_KNOWN_HOSTS"])
    right = known_hosts.read_bytes()
    other = asyncssh.generate_private_key("ssh-ed25519").export_public_key()
    known_hosts.write_bytes(right.split()[0] + b" " + other)
    status = site.finish(site.admin, site.admin.post("/roster"))
    assert status["state"] == "failed"
    assert "host key" in site.admin.get("/roster").json()[0]["job"]["problem"]
    assert list(site.standins.uploads.iterdir()) == []

    known_hosts.write_bytes(right)
    site.sql("DELETE FROM hospital_employees")  # which a replay that built it again would show
    core.app.job(status["id"]).replay()
    site.drain()
    assert arrived(site).active.max_row == 26
    sent, refused = site.admin.get("/transfers").json()
    assert sent["error"] is None
    assert "host key is not the one that we trust" in refused["error"]


def test_an_upload_that_is_cut_off_never_has_the_final_name(site, monkeypatch):
    async def half(file):
        yield b"PK"
        raise ConnectionResetError

    with monkeypatch.context() as broken:
        broken.setattr(tarry.File, "achunks", half)
        assert site.finish(site.admin, site.admin.post("/roster"))["state"] == "scheduled"
    assert [path.suffix for path in site.standins.uploads.iterdir()] == [".part"]
    assert "upload by SFTP failed" in site.admin.get("/roster").json()[0]["job"]["problem"]
    assert site.admin.post("/roster").json()["duplicate"]  # and it ends the wait for the retry
    site.drain()
    assert arrived(site).active.max_row == 26
