"""`headrace convert`: files as people save them, written as a dataset."""
