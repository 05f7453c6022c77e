"""Faults cause only the errors that tarry documents."""


def steady(history):
    doomed = {e["victim"] for e in history.events["doomed"]}
    for e in history.events["exit"]:
        yield e["victim"] not in doomed and f"process {e['victim']} exited:\n{e['log']}"
    for e in history.events["surprise"]:
        yield e["text"]
