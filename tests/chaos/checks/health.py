"""Faults cause only the errors that tarry documents."""


def no_unexpected_errors(history):
    killed = {e["process"] for e in history.events["exit_expected"]}
    for e in history.events["exit"]:
        yield e["process"] not in killed and f"process {e['process']} exited:\n{e['log']}"
    for e in history.events["unexpected_error"]:
        yield e["text"]
