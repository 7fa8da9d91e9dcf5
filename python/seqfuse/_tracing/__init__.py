"""Finds the places where a program mixes a sequence, and says whether each ran fused.

    recording (a live program)  \\
                                 events -> steps -> patterns -> sites -> report
    files (a saved profile)     /

Only `recording` needs torch.
"""
