from datetime import date

import tarry

app = tarry.App()


@app.task(name="clinic.export", queue="exports", hide_args=["code"])
def export(user: int, day: date, code: str = "", wards: tuple[int, ...] = ()) -> str:
    return f"{user} {day:%A} {code} {wards}"


@app.task(name="clinic.fail", attempts=1)
def fail() -> None:
    raise ValueError("[bold]markup[/bold] \x1b[2J")
