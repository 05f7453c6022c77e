"""Moving a namespace to another store, directly or through a file. It knows no feature.

moves.py        the commands: copy, export and import
archive.py      the file
receiver.py     writing to the target, also again after the source has changed
ledger.py       what has been copied so far
fingerprint.py  whether the source has changed since it was read
contents.py     reading all that a store holds
marks.py        what keeps workers away from a store that has moved, or is not complete yet
"""
