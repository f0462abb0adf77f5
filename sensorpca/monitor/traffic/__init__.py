"""Finds drops of flow or speed below the calendar profile, tick by tick."""
