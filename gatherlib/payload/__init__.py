"""Turns users' data into buffers, and many batches' buffers into one result. No communication.

`tree` walks nested data, and `containers` puts it together again. `rows` tells rows from fields.
`packing` turns the fields into buffers through `codecs`, and `spec` describes them and says what
can be joined. `merge` builds the result, with `padding`. `summary` tells whether two ranks hold the
same. `columns` holds many small batches, and `arrivals` those that are on their way from a device.
A `tally` keeps the `totals` of a nest of fields.
"""
