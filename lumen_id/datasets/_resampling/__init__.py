"""From time stamps of any kind to one uniform grid."""
