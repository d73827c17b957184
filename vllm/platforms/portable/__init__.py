"""Runs the official wheel's V2 model runner where there is no accelerator."""
