"""One field as bytes, and back.

`dense` is for ordinary tensors and arrays, and `irregular` for the other ones. Objects are
`pickled` on their way between ranks, and stored as `json_rows`.
"""
