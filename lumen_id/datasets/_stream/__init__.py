"""Rows that arrive one at a time, as samples on a model's grid."""
