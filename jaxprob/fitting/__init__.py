"""Joining the layers below into a fit."""
