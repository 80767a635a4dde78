"""Logs that are text: delimited tables, and the formats of LabVIEW, EcosimPro, oscilloscopes and JSON."""
