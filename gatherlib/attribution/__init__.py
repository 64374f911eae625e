"""Says which batch a user's data is of, and which of its rows are real. It never communicates.

`loops` follows the user's loops, and `kinds` what each has gathered. From those, `rule` decides.
`unpadding` drops what is not real, and `adds` checks that a Collector or Mean saw each batch once.
"""
