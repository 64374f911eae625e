"""The one path of every gather.

`engine` runs it: the ranks swap `headers` and check them, `plans` lays out the result, and `wire`
and `device_wire` move the bytes.
On a mesh, `peers` first compares the ranks that are counted once.
"""
