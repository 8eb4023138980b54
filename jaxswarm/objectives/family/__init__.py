"""Generated problems, for training and for choosing designs.

Each kind is a function of a point and a member, and a `draw_` function that makes members. All
that differs between members is data, so one compiled program serves them.
"""
