"""Findings, the reasons for what was not checked, repros, known failures and summaries."""
