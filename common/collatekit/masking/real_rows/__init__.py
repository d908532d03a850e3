"""Don't compute the padding: run position-wise calls on the real rows alone.

    padded      a a a       real rows   a a a b c c
                b . .
                c c .

`layout.py` moves values between the two forms. `deferred.py` keeps a result as rows until a call
needs it padded. `rules.py` and `attention.py` have the calls that can work on rows.
"""
