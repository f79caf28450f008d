"""What the near end and the far end say to each other. It does no I/O, and the same text runs at both ends.

    frames     the bytes on one lane, which is one SSH channel; and how both ends prove the token
    lane       what one lane has in flight, and how much more it can take
    delivery   every frame arrives at least once, over the lanes that are quickest, in any order
    streams    each stream's frames are put in order and taken once; data flows by credit

It is sent to the gateway, so it must run on Python 3.8 with only the standard library.
"""
