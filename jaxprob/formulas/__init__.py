"""Entries built from the columns of a frame. These modules load pandas and formulaic, so they are imported on use.

formulaic parses a formula, and supplies its transforms, contrasts and rank rules. The matrices are filled here, since
it drops incomplete rows, zeroes unseen levels, and keeps a state that only pickle can store.
"""
