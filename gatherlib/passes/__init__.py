"""Who gets which batch, and the record of it. Nothing here loads data or communicates.

`turns` is the arithmetic of dealing. A `Step` describes one batch that was yielded, and `record`
holds what a rank knows of a whole pass. Each batch has one of the `seeds`, and is kept with one of
the `labels`.
"""
