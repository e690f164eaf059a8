"""What a block keeps for its backward, and the ways in which it could keep less.

`ways.py` has the data that is stored with a block, `cuts.py` finds the cheapest cut of a joint
graph for a price of memory, and `survey.py` lists the cuts that are worth having.
"""
